"""The header of NumPy's files."""

from typing import IO

import numpy as np


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Shape, whether the order is Fortran's, and type. `file` is left at the data."""
    formats = np.lib.format
    major, _ = formats.read_magic(file)
    return (formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0)(file)
