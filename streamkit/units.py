"""Sizes as people write and read them."""

import math
import numbers
import re

Size = int | float | str

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(%|[kmgt]i?b?|b|)", re.IGNORECASE)


def parse_size(size: Size, whole: int) -> int:
    """Turn bytes, ``"2GB"``, ``"512MiB"`` or ``"40%"`` (of `whole`) into bytes."""
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip()):
            number, unit = float(match[1]), match[2].lower()
            if unit != "%":
                power = "bkmgt".index(unit[:1] or "b")
                return int(number * (1024 if "i" in unit else 1000) ** power)
            if number <= 100:
                return int(whole * number / 100)
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        number = float(size)
        # 0.5 is more likely meant as a share than as half a byte.
        if math.isfinite(number) and (number == 0 or number >= 1):
            return int(number)
    raise ValueError(
        f"{size!r} is not a size. Give a number of bytes, or text like '2GB', '512MiB' or '40%'."
    )


def format_size(size: float) -> str:
    """Show bytes in binary units, to three figures."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            digits = 0 if unit == "B" or abs(size) >= 100 else 1 if abs(size) >= 10 else 2
            return f"{size:.{digits}f} {unit}"
        size /= 1024
    return f"{size:.2f} TiB"
