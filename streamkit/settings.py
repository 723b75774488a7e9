"""The settings of this process: what `configure` set, else the environment, else a default."""

import getpass
import math
import numbers
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

Size = int | float | str

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(%|[kmgt]i?b?|b|)", re.IGNORECASE)

chosen: dict[str, Size] = {}

# Far above what datasets hold, and low enough that a hostile or broken file is refused quickly.
LIMITS = {
    "max_depth": 4,
    "max_members": 50_000_000,
    "max_member_size": 64 << 30,
    "max_pixels": 1_000_000_000,
}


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


def limit(name: str) -> int:
    """One of `LIMITS`, as `configure` left it."""
    return int(chosen.get(name, LIMITS[name]))


def size(name: str, whole: int, default: str) -> int:
    """Resolve a size setting to bytes. A percentage is of `whole`."""
    if name in chosen:
        return parse_size(chosen[name], whole)
    variable = f"STREAMKIT_{name.upper()}"
    try:
        return parse_size(os.environ.get(variable) or default, whole)
    except ValueError as error:
        raise ValueError(f"{variable}: {error}") from None


def ranks() -> int:
    """How many ranks of a distributed job share this machine, and so its RAM and cores."""
    launched = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(chosen.get("ranks", launched if launched.isdecimal() else 1)))


def home() -> Path:
    """The folder asked for as scratch space. It may not exist or be writable: see `scratch`."""
    if path := chosen.get("home") or os.environ.get("STREAMKIT_HOME"):
        return Path(str(path)).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("streamkit")


def scratch(name: str) -> Path | None:
    """A folder for one kind of scratch file that only this user can write, or None.

    It lies under `home`, or under the system's temporary folder if `home` cannot be used.
    """
    for root in _roots():
        folder = root / name
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
            if os.access(folder, os.W_OK) and is_private(folder.lstat()):
                return folder
        except OSError:
            continue
    return None


def is_private(status: os.stat_result) -> bool:
    """Whether no other user can write this file or folder."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _roots() -> Iterator[Path]:
    yield home()
    try:
        user = os.geteuid() if hasattr(os, "geteuid") else getpass.getuser()
        yield Path(tempfile.gettempdir(), f"streamkit-{user}")
    except OSError:
        return
