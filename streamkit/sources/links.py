"""Links inside an archive, followed as they would be after extraction."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain

import numpy as np

from streamkit.sources.names import Names
from streamkit.sources.ordering import find, sorted_rows, span

_MOST_HOPS = 40  # as on Linux


def resolve(
    names: Names, rows: np.ndarray, links: dict[str, tuple[int, str]], warnings: list[str]
) -> tuple[Names, np.ndarray]:
    """Add to sorted `names` and their `rows` the files that links lead to.

    `links` gives, for each link, how many files were stored before it, and its target.
    """
    targets, keep = {}, np.ones(len(names), bool)
    for name, (before, target) in links.items():
        at = find(names, name)
        if at < 0 or rows.item(at) < before:
            targets[name] = target
            if at >= 0:
                keep[at] = False
    all_names, all_rows = names, rows
    names, rows = names.take(keep), rows[keep]
    ordered, broken = sorted(targets), set()

    def expand(alias: str, link: str, inside: tuple[str, ...]) -> Iterator[tuple[str, int]]:
        real = _follow(link, targets)
        if real is None:
            # GNU tar stores a file that it was given twice as a hard link to itself.
            if (at := find(all_names, link)) >= 0 and _is_itself(link, targets[link]):
                yield alias, all_rows.item(at)
            else:
                broken.add(link)
            return
        if (at := find(names, real)) >= 0:
            yield alias, rows.item(at)
            return
        inside, prefix = (*inside, link), f"{real}/"
        if not real or any(name.startswith(prefix) for name in inside):
            return  # a loop: the link leads to a folder that is being listed
        below = ordered[bisect_left(ordered, prefix) : bisect_left(ordered, f"{real}0")]
        if not below and not span(names, real) or len(inside) > _MOST_HOPS:
            broken.add(link)
            return
        for at in span(names, real):
            yield alias + names[at][len(real) :], rows.item(at)
        for name in below:
            yield from expand(alias + name[len(real) :], name, inside)

    added = dict(chain.from_iterable(expand(link, link, ()) for link in ordered))
    if broken:
        warnings.append(left_out(sorted(broken), "links that lead to no file in it"))
    joined = Names.of(chain(names, added))
    order = sorted_rows(joined)
    return joined.take(order), np.append(rows, np.array(list(added.values()), rows.dtype))[order]


def left_out(names: list[str], what: str) -> str:
    """Word a warning about entries that cannot be read."""
    examples = ", ".join(map(repr, names[:3]))
    return f"left out {what} ({len(names):,}, such as {examples}). Replace them if they are data."


def _is_itself(link: str, target: str) -> bool:
    return _follow(f"{link}/../{target}", {}) == link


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
