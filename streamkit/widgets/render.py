"""The panel's HTML. Every name from the user goes through `escape`."""

import time
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from streamkit.budgets.usage import Usage
from streamkit.memory.registry import CacheReport
from streamkit.memory.variables import SMALLEST, Variable
from streamkit.util.units import format_size
from streamkit.widgets.reading import Loading, Reading

WINDOW = 300  # seconds on the timeline

# Mid-tones, which stand out on white and on black.
CACHE, PREFETCH, _KERNEL, _OTHERS = "#12a594", "#f2a818", "#5b7cf0", "#8b93a166"
ALARM = "#e5484d"

# Colab's variables, then Jupyter's, then a literal. Text and background are always set together,
# because VS Code paints widgets white in every theme.
STYLE = """<style>
.sk-panel { --sk-text: var(--colab-primary-text-color, var(--jp-ui-font-color0, #1c2024));
  --sk-line: #8b93a140; --sk-soft: #8b93a117; color: var(--sk-text);
  background: var(--colab-primary-surface-color, var(--jp-layout-color0, #fff));
  border: 1px solid var(--sk-line); border-radius: 12px; padding: 12px 16px; max-width: 760px;
  box-sizing: border-box; overflow: hidden; }
.sk-panel .widget-html, .sk-panel .widget-html-content { margin: 0; min-width: 0;
  color: var(--sk-text); font: 13px/1.45 system-ui, -apple-system, "Segoe UI", Roboto, sans-serif;
  font-variant-numeric: tabular-nums; }
.sk-panel .sk-split { display: flex; justify-content: space-between; align-items: baseline;
  gap: 4px 14px; flex-wrap: wrap; }
.sk-panel .sk-dim { opacity: .68; font-size: 12px; font-weight: 400; }
.sk-panel .sk-big { font-size: 22px; font-weight: 650; letter-spacing: -.01em; }
.sk-panel .sk-bar { display: flex; height: 6px; margin: 5px 0; border-radius: 6px; overflow: hidden;
  background: #8b93a12e; }
.sk-panel .sk-ram .sk-bar { height: 12px; }
.sk-panel .sk-key { display: flex; flex-wrap: wrap; gap: 0 16px; font-size: 12px; }
.sk-panel .sk-key i { display: inline-block; width: 9px; height: 9px; margin-right: 5px;
  border-radius: 3px; }
.sk-panel svg { display: block; width: 100%; margin: 8px 0; border-radius: 8px;
  background: var(--sk-soft); font-size: 10.5px; }
.sk-panel svg text { fill: currentColor; }
.sk-panel .sk-tiles { display: grid; grid-template-columns: repeat(auto-fit, minmax(190px, 1fr));
  gap: 8px; margin-bottom: 6px; }
.sk-panel .sk-tile { padding: 7px 11px; border-radius: 8px; background: var(--sk-soft); }
.sk-panel .sk-tile b { font-size: 15px; font-weight: 620; }
.sk-panel .sk-row { display: grid; grid-template-columns: minmax(0, 5fr) 2fr 215px; gap: 12px;
  align-items: center; padding-right: 10px; }
.sk-panel .sk-cut { overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
.sk-panel .sk-note { margin-top: 8px; padding: 6px 11px; border-radius: 8px; background: #12a5941f;
  overflow-wrap: anywhere; }
.sk-panel .sk-buttons { margin-top: 6px; padding-top: 9px; border-top: 1px solid var(--sk-line); }
.sk-panel .jupyter-button.widget-button { height: 26px; margin: 2px 6px 2px 0; padding: 0 11px;
  border: 1px solid var(--sk-line); border-radius: 7px; background: var(--sk-soft);
  box-shadow: none; color: var(--sk-text); font: 500 12px/24px system-ui, sans-serif; }
.sk-panel .jupyter-button.widget-button:hover { background: var(--sk-line); box-shadow: none; }
.sk-panel .jupyter-button.widget-button.sk-main { border-color: #0d8276; background: #0d8276;
  color: #fff; }
</style>"""


class Point(NamedTuple):
    time: float
    process: int
    cache: int


def overview(
    now: Reading, history: Sequence[Point], events: Iterable[tuple[float, str, str]]
) -> str:
    tiles = [*_gpus(now.usage), _loader(now.loading), _disk(now.usage)]
    timeline = _timeline(now.time, history, events)
    return f'{_ram(now)}{timeline}<div class="sk-tiles">{"".join(tiles)}</div>'


def dataset(row: CacheReport) -> str:
    hits = "no reads" if row.hit_rate is None else f"{row.hit_rate:.0%} hits"
    held = f"{row.share:.0%} cached · {format_size(row.size)}" if row.cache else "cache off"
    return (
        f'<div class="sk-row"><div class="sk-cut" title="{escape(row.name)}">{escape(row.name)} '
        f'<span class="sk-dim">{row.samples:,} samples</span></div>{bar([(row.share, CACHE)], 1)}'
        f'<div class="sk-dim sk-cut" style="text-align:right">{held} · {hits}</div></div>'
    )


def budget(size: int) -> str:
    return f'<span class="sk-dim">Budget</span> <b style="margin-right:8px">{format_size(size)}</b>'


def note(title: str, text: str) -> str:
    stamp = f'<span class="sk-dim">{time.strftime("%H:%M:%S")}</span>'
    return f'<div class="sk-note">{stamp} <b>{escape(title)}</b> {escape(text)}</div>'


def holders(found: Sequence[Variable]) -> str:
    if not found:
        return note("Largest variables:", f"none holds {format_size(SMALLEST)} or more.")
    most = found[0].ram + found[0].gpu
    rows = "".join(
        f'<div class="sk-row"><div class="sk-cut">{escape(one.name)} <span class="sk-dim">'
        f"{escape(one.kind)}</span></div>{bar([(one.ram, _KERNEL), (one.gpu, PREFETCH)], most)}"
        f'<div class="sk-dim" style="text-align:right">{format_size(one.ram)} RAM'
        f"{f' · {format_size(one.gpu)} GPU' if one.gpu else ''}</div></div>"
        for one in found[:8]
    )
    return f'<div class="sk-note"><b>Largest variables</b>{rows}</div>'


def bar(parts: Iterable[tuple[float, str]], whole: float) -> str:
    pieces = (
        f'<div style="width:{100 * size / max(whole, 1):.2f}%;background:{colour}"></div>'
        for size, colour in parts
    )
    return f'<div class="sk-bar">{"".join(pieces)}</div>'


def _ram(now: Reading) -> str:
    use = now.usage
    # The kernel's libraries count as its own here, and as reclaimable in the system's total.
    used = min(use.limit, max(use.limit - use.available, use.process))
    parts = {
        "cache": (use.cache, CACHE),
        "prefetch": (use.prefetch, PREFETCH),
        "rest of this kernel": (max(0, use.process - use.cache - use.prefetch), _KERNEL),
        "others": (max(0, used - use.process), _OTHERS),
    }
    key = "".join(
        f'<span><i style="background:{colour}"></i>{name} <b>{format_size(size)}</b></span>'
        for name, (size, colour) in parts.items()
    )
    alarm = f' style="color:{ALARM}"' if used > 0.85 * use.limit else ""
    stamp = time.strftime("%H:%M:%S", time.localtime(now.time))
    return (
        f'<div class="sk-ram"><div class="sk-split"><div><span class="sk-big"{alarm}>'
        f'{format_size(used)}</span> <span class="sk-dim">of {format_size(use.limit)} RAM</span>'
        f'</div><div class="sk-dim"><b>streamkit</b> · read at <span class="sk-time">{stamp}</span>'
        f'</div></div>{bar(parts.values(), use.limit)}<div class="sk-key">{key}</div></div>'
    )


def _timeline(
    now: float, history: Sequence[Point], events: Iterable[tuple[float, str, str]]
) -> str:
    width, height, floor, roof = 728, 126, 102, 34
    span = min(WINDOW, max(20, now - history[0].time))
    points = [point for point in history if point.time >= now - span - 0.01]
    peak = max(points, key=lambda point: point.process)

    def x(moment: float) -> float:
        return round(width - 8 - (now - moment) / span * (width - 16), 1)

    def y(size: int) -> float:
        return round(floor - size / max(peak.process, 1) * (floor - roof), 1)

    def text(
        at: float, level: float, words: str, anchor: str = "start", opacity: float = 0.68
    ) -> str:
        where = f'x="{at}" y="{level}" text-anchor="{anchor}"'
        return f'<text {where} opacity="{opacity}">{escape(words)}</text>'

    shapes = []
    for colour, opacity, sizes in (
        (_KERNEL, 0.2, [point.process for point in points]),
        (CACHE, 0.45, [point.cache for point in points]),
    ):
        line = " ".join(f"{x(p.time)},{y(size)}" for p, size in zip(points, sizes, strict=True))
        shapes.append(
            f'<polygon points="{x(points[0].time)},{floor} {line} {x(now)},{floor}" '
            f'fill="{colour}" opacity="{opacity}"/><polyline points="{line}" fill="none" '
            f'stroke="{colour}" stroke-width="1.6" stroke-linejoin="round"/>'
        )
    labelled = -width
    for moment, kind, label in events:
        if (at := x(moment)) < 8:
            continue
        if kind == "release":
            shapes.append(
                f'<path class="sk-release" d="M{at} {floor + 1}l4 6h-8z" fill="{ALARM}">'
                f"<title>released {escape(label)}</title></path>"
            )
            continue
        shapes.append(
            f'<path d="M{at} 5V{floor}" stroke="currentColor" opacity=".3" stroke-dasharray="2 3"/>'
        )
        if at - labelled > 44 and at < width - 40:
            shapes.append(text(at + 4, 14, label))
            labelled = round(at)
    left = x(peak.time) > width / 2
    shapes += [
        f'<circle cx="{x(peak.time)}" cy="{roof}" r="3" fill="{_KERNEL}"/>',
        text(
            x(peak.time),
            roof - 6,
            f"peak {format_size(peak.process)}",
            "end" if left else "start",
            1,
        ),
        text(
            8,
            height - 5,
            f"this kernel, last {span / 60:.0f} min"
            if span > 90
            else f"this kernel, last {span:.0f} s",
        ),
        f'<text x="{width - 8}" y="{height - 5}" text-anchor="end" opacity=".8">'
        f'<tspan fill="{ALARM}">▲</tspan> release</text>',
    ]
    return f'<svg viewBox="0 0 {width} {height}" role="img">{"".join(shapes)}</svg>'


def _tile(title: str, figure: str, aside: str, share: str, detail: str) -> str:
    return (
        f'<div class="sk-tile"><div class="sk-dim sk-cut">{escape(title)}</div><b>{figure}</b> '
        f'<span class="sk-dim">{aside}</span>{share}<div class="sk-dim sk-cut">{detail}</div></div>'
    )


def _gpus(use: Usage) -> list[str]:
    tiles = []
    for index, gpu in enumerate(use.gpus):
        others = max(0, (gpu.used or 0) - gpu.reserved)
        parts = [
            (gpu.allocated, _KERNEL),
            (gpu.reserved - gpu.allocated, PREFETCH),
            (others, _OTHERS),
        ]
        busy = "" if gpu.utilization is None else f" · {gpu.utilization}% busy"
        total = f" of {format_size(gpu.total)}" if gpu.total else ""
        tiles.append(
            _tile(
                f"GPU {index} · {gpu.name}",
                format_size(gpu.allocated),
                f"allocated{total}",
                bar(parts, gpu.total or gpu.reserved),
                f"{format_size(gpu.reserved)} reserved{busy}",
            )
        )
    return tiles or [_tile("GPU", "No GPU", "in use", bar([], 1), "nothing to free")]


def _loader(loading: Loading | None) -> str:
    if loading is None:
        return _tile("Loader", "Idle", "", bar([], 1), "no sk.Loader is running")
    return _tile(
        "Loader" if loading.running else "Loader · last pass",
        f"{loading.rate:,.0f}",
        "images/s",
        bar([(loading.waiting, PREFETCH)], 1),
        f"waits for data {loading.waiting:.0%} of the time",
    )


def _disk(use: Usage) -> str:
    aside = f"of {format_size(use.disk_budget)}" if use.disk_budget else "turned off"
    share = bar([(use.disk, CACHE)], use.disk_budget)
    return _tile("Disk cache", format_size(use.disk), aside, share, "for what does not fit in RAM")
