"""Where the data of a tar's sparse member belongs, in each of GNU tar's four notations."""

from streamkit.sources.storage import Storage
from streamkit.sources.tar.fields import BLOCK, decimal, number

RUNS = b"GNU.sparse.map"
_LONGEST_MAP = 1 << 24


def is_sparse(kind: bytes, fields: dict[bytes, bytes]) -> bool:
    return kind == b"S" or b"GNU.sparse.size" in fields or b"GNU.sparse.realsize" in fields


def layout(
    storage: Storage, header: bytes, fields: dict[bytes, bytes], start: int, stored: int
) -> tuple[int, int, list[int], int] | None:
    """The offset and count of the stored bytes, the offset and length of each run in turn, and
    the size with holes. None if these do not agree."""
    size = decimal(fields.get(b"GNU.sparse.realsize") or fields.get(b"GNU.sparse.size", b""))
    if header[156:157] == b"S":
        size, runs, more = number(header[483:495]), _slots(header[386:482]), header[482]
        while more:
            block = storage.read(start, BLOCK)
            if len(block) < BLOCK or len(runs) > _LONGEST_MAP // 12:
                return None
            runs += _slots(block[:504])
            start, more = start + BLOCK, block[504]
    elif fields.get(b"GNU.sparse.major") == b"1":
        # The count of runs, then each number, a line each, come before the data.
        count = decimal(storage.read(start, 24).partition(b"\n")[0])
        if count < 0:
            return None
        text = storage.read(start, min(stored, 42 * count + 24, _LONGEST_MAP))
        *lines, rest = text.split(b"\n", min(2 * count + 1, len(text)))
        if len(lines) != 2 * count + 1:
            return None
        used = -(-(len(text) - len(rest)) // BLOCK) * BLOCK
        runs, start, stored = list(map(decimal, lines[1:])), start + used, stored - used
    else:
        runs = list(map(decimal, fields[RUNS].split(b","))) if fields.get(RUNS) else []
    end = 0
    for offset, length in zip(runs[::2], runs[1::2], strict=False):
        if offset < end or length < 0:
            return None
        end = offset + length
    sound = len(runs) % 2 == 0 and end <= size < 1 << 62 and sum(runs[1::2]) == stored
    return (start, stored, runs, size) if sound else None


def _slots(data: bytes) -> list[int]:
    used = [at for at in range(0, len(data), 24) if data[at]]
    return [number(data[at + half : at + half + 12]) for at in used for half in (0, 12)]
