"""The fields of a tar's headers."""

from collections.abc import Iterator

from streamkit.sources.storage import damaged_archive

BLOCK = 512
RECORD = 20 * BLOCK


def is_header(block: bytes) -> bool:
    """Whether `block` is a member's header, going by its checksum."""
    if len(block) != BLOCK:
        return False
    rest = (block[:148] + block[156:]).replace(b"\0", b"")
    total, stated = sum(rest) + 8 * ord(" "), number(block[148:156])
    # Some old programs summed signed bytes.
    return stated == total or 0 < stated == total - 256 * sum(byte > 127 for byte in rest)


def is_empty(head: bytes, size: int) -> bool:
    """Whether a file of `size` bytes that starts with `head` is a tar with no members."""
    return size in (2 * BLOCK, RECORD) and len(head) == size and not head.strip(b"\0")


def header_names(block: bytes) -> dict[bytes, bytes]:
    name = string(block[:100])
    # GNU headers keep times where POSIX ones keep the start of a long name.
    if block[257:263] == b"ustar\0" and block[345]:
        name = string(block[345 : 476 if block[508:] == b"tar\0" else 500]) + b"/" + name
    return {b"name": name, b"link": string(block[157:257])}


def pax(data: bytes, location: str) -> Iterator[tuple[bytes, bytes]]:
    """Parse records of the form ``"<length> <key>=<value>\\n"``."""
    at, runs = 0, []
    while at < len(data) and data[at]:
        digits = data[at : at + 20].partition(b" ")[0]
        end = at + decimal(digits)
        key, equals, value = data[at + len(digits) + 1 : max(end, 0)].partition(b"=")
        if end <= at or end > len(data) or not equals or not value.endswith(b"\n"):
            raise damaged_archive(location, "an extended header is garbled")
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):  # these two repeat
            runs.append(value[:-1])
        elif key not in (b"name", b"link"):
            yield key, value[:-1]
        at = end
    if runs:
        yield b"GNU.sparse.map", b",".join(runs)


def string(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def decimal(digits: bytes) -> int:
    return int(digits) if digits.isdigit() and len(digits) < 200 else -1


def number(field: bytes) -> int:
    """An octal or base-256 field. Negative if it is neither."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    try:
        return int(string(field).strip() or b"0", 8)
    except ValueError:
        return -1


def shown(fields: dict[bytes, bytes]) -> str:
    name = fields.get(b"GNU.sparse.name") or fields.get(b"path") or fields[b"name"]
    return repr(name.decode(errors="replace"))
