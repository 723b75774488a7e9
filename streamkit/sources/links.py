"""Links inside an archive, followed as they would be after extraction."""

from bisect import bisect_left
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from streamkit.sources.names import Names
from streamkit.sources.ordering import find, span

_MOST_HOPS = 40  # as on Linux


class Link(NamedTuple):
    name: str
    target: str
    hard: bool
    files_before: int  # how many files were stored before it


def resolve(stored: Names, links: list[Link], warnings: list[str]) -> tuple[Names, np.ndarray]:
    """The sorted names of files and links together, and the row in `stored` that each reads."""
    files, targets, broken = _replay(stored, links)
    names, rows = _sort(files)
    ordered = sorted(targets)

    def expand(alias: str, inside: tuple[str, ...]) -> None:
        """Add as `alias` whatever the last of the links in `inside` leads to."""
        real = _follow(inside[-1], targets)
        if real is None or len(inside) > _MOST_HOPS:
            broken.add(inside[-1])
        elif (at := find(names, real)) >= 0:
            files[alias] = rows.item(at)
        # A link to a folder that is being listed would be a loop.
        elif real and not any(link.startswith(f"{real}/") for link in inside):
            below = ordered[bisect_left(ordered, f"{real}/") : bisect_left(ordered, f"{real}0")]
            if not below and not span(names, real):
                broken.add(inside[-1])
            for at in span(names, real):
                files[alias + names[at][len(real) :]] = rows.item(at)
            for link in below:
                expand(alias + link[len(real) :], (*inside, link))

    for link in ordered:
        expand(link, (link,))
    if broken:
        warnings.append(left_out(sorted(broken), "links that lead to no file in it"))
    return _sort(files)


def left_out(names: list[str], what: str) -> str:
    """Word a warning about entries that cannot be read."""
    examples = ", ".join(map(repr, names[:3]))
    return f"left out {what} ({len(names):,}, such as {examples}). Replace them if they are data."


def _replay(stored: Names, links: list[Link]) -> tuple[dict[str, int], dict[str, str], set[str]]:
    """Extract on paper: the row of each file, the target of each symlink, and broken hard links.

    Order matters, because a hard link keeps its bytes when its target is stored again later.
    """
    entries: dict[str, int | str] = {}
    rows, done, broken = zip(stored, count()), 0, set()
    for link in links:
        entries.update(islice(rows, link.files_before - done))
        done = link.files_before
        if not link.hard:
            entries[link.name] = link.target
        elif link.target in entries:
            entries[link.name] = entries[link.target]
        else:
            broken.add(link.name)
    entries.update(rows)
    files = {name: row for name, row in entries.items() if isinstance(row, int)}
    return files, {name: to for name, to in entries.items() if isinstance(to, str)}, broken


def _sort(files: dict[str, int]) -> tuple[Names, np.ndarray]:
    names = sorted(files)
    return Names.of(names), np.array([files[name] for name in names], np.int64)


def _follow(path: str, targets: dict[str, str]) -> str | None:
    """Where `path` really is. None if it leaves the archive or goes round in a circle."""
    real: list[str] = []
    pending, hops = path.split("/")[::-1], 0
    while pending:
        part = pending.pop()
        if part == "..":
            if not real:
                return None
            real.pop()
        elif part not in ("", "."):
            target = targets.get("/".join([*real, part]))
            if target is None:
                real.append(part)
            elif target.startswith("/") or (hops := hops + 1) > _MOST_HOPS:
                return None
            else:
                pending += target.split("/")[::-1]
    return "/".join(real)
