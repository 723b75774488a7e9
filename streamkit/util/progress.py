"""Progress bars for whatever takes over a second."""

import os
from typing import TYPE_CHECKING, NoReturn

from streamkit import settings

if TYPE_CHECKING:
    from tqdm import tqdm


def bar(
    description: str, total: int | None, unit: str = "B", show: bool = True
) -> "tqdm[NoReturn]":
    """A `tqdm.auto` bar that stays hidden for the first second. Use it as a context manager."""
    from tqdm.auto import tqdm

    wanted = settings.chosen.get("progress", os.environ.get("STREAMKIT_PROGRESS") != "0")
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        unit_divisor=1024,
        delay=1,
        leave=False,
        disable=not (show and wanted),
    )
