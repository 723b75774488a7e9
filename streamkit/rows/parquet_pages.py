"""Where the values of an uncompressed Parquet column lie, which pyarrow does not tell.

With that, one image costs one read of its own size. Whatever is not understood here is left to
pyarrow, which also reports any damage.
"""

from collections.abc import Callable

import numpy as np

# Reads `count` bytes at an offset, or fewer at the end of the file.
Read = Callable[[int, int], bytes]
Struct = dict[int, "int | Struct"]

# The numbers that the format gives to its pages' fields and to their values.
_TYPE, _SIZE, _HEADER_1, _HEADER_2 = 1, 3, 5, 8
_PAGE_1, _PAGE_2 = 0, 3
_COUNT, _ENCODING_1, _LEVEL_ENCODING_1, _ENCODING_2, _LEVELS_2 = 1, 2, 3, 4, (5, 6)
_PLAIN, _RLE = 0, 3
# And those of Thrift's compact protocol, in which the headers are written.
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12
_HEADER_SIZES = 64, 1 << 14  # without statistics, and with
_DEEPEST = 4


def locate_values(
    read: Read, start: int, size: int, count: int, has_levels: bool
) -> np.ndarray | None:
    """The offset and length of each of `count` values, in a chunk of `size` bytes at `start`."""
    found: list[int] = []
    at, stop = start, start + size
    try:
        while at < stop:
            header, at = _header_at(read, at)
            end = at + _number(header, _SIZE)
            values, at = _values_in(read, header, at, has_levels)
            if not at <= end <= stop or 4 * values > end - at:
                return None
            for _ in range(values):
                length = int.from_bytes(read(at, 4), "little")
                found += at + 4, length
                if (at := at + 4 + length) > end:  # some are null, and so are not stored
                    return None
            if at != end:
                return None
    except (LookupError, ValueError):
        return None
    return np.array(found, np.int64).reshape(-1, 2) if len(found) == 2 * count else None


def _values_in(read: Read, header: Struct, at: int, has_levels: bool) -> tuple[int, int]:
    """How many values a page has, and where the first is."""
    is_first_version = _number(header, _TYPE) == _PAGE_1
    page = header[_HEADER_1 if is_first_version else _HEADER_2]
    if isinstance(page, int) or header[_TYPE] not in (_PAGE_1, _PAGE_2):
        raise ValueError
    if page[_ENCODING_1 if is_first_version else _ENCODING_2] != _PLAIN:
        raise ValueError
    if not is_first_version:
        at += sum(_number(page, field) for field in _LEVELS_2)
    elif has_levels:
        if page[_LEVEL_ENCODING_1] != _RLE:
            raise ValueError
        at += 4 + int.from_bytes(read(at, 4), "little")
    return _number(page, _COUNT), at


def _number(struct: Struct, field: int) -> int:
    if not isinstance(value := struct[field], int) or value < 0:
        raise ValueError
    return value


def _header_at(read: Read, at: int) -> tuple[Struct, int]:
    """A page's header, and where it ends."""
    for size in _HEADER_SIZES:
        try:
            header, length = _struct(read(at, size), 0, 0)
            return header, at + length
        except IndexError:
            continue
    raise ValueError


def _struct(data: bytes, at: int, depth: int) -> tuple[Struct, int]:
    """Its integers and inner structs, by their numbers."""
    struct: Struct = {}
    field = 0
    while mark := data[at]:
        step, kind = divmod(mark, 16)
        field, at = field + step, at + 1
        if not step or depth > _DEEPEST:
            raise ValueError
        if kind == _STRUCT:
            struct[field], at = _struct(data, at, depth + 1)
        elif kind in _INTEGERS:
            zigzag, at = _varint(data, at)
            struct[field] = (zigzag >> 1) ^ -(zigzag & 1)
        elif kind == _BINARY:
            at = sum(_varint(data, at))
        elif kind not in _BOOLEANS:
            raise ValueError
    return struct, at + 1


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return value, at + place + 1
    raise ValueError
