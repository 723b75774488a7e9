"""The widgets' style sheet and HTML. Every name from the user goes through `escape`."""

import time
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from streamkit.memory.budget.registry import CacheReport, FoldMemory
from streamkit.memory.leaks.variables import LEAST_GROWTH_SHOWN, Variable
from streamkit.memory.usage import Usage
from streamkit.ui.widgets.reading import Loading, Reading
from streamkit.util import markup
from streamkit.util.text import format_size

# Mid-tones, which stand out on white and on black.
CACHE, PREFETCH, KERNEL, OTHERS = "#12a594", "#f2a818", "#5b7cf0", "#8b93a166"
ALARM = "#e5484d"

# Colab's variables, then Jupyter's, then a literal. Text and background are always set together,
# because VS Code paints widgets white in every theme.
STYLE = """<style>
.sk-panel { --sk-text: var(--colab-primary-text-color, var(--jp-ui-font-color0, #1c2024));
  --sk-line: #8b93a140; --sk-soft: #8b93a117; color: var(--sk-text);
  background: var(--colab-primary-surface-color, var(--jp-layout-color0, #fff));
  border: 1px solid var(--sk-line); border-radius: 12px; padding: 12px 16px; max-width: 760px;
  box-sizing: border-box; overflow: hidden; container-type: inline-size; width: 100%;
  min-width: 310px; }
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
.sk-panel .sk-tiles { display: grid; gap: 8px; margin-bottom: 6px;
  grid-template-columns: repeat(auto-fit, minmax(min(190px, 100%), 1fr)); }
.sk-panel .sk-tile { padding: 7px 11px; border-radius: 8px; background: var(--sk-soft); }
.sk-panel .sk-tile b { font-size: 15px; font-weight: 620; }
.sk-panel .sk-row { display: grid; grid-template-columns: minmax(0, 5fr) 2fr 215px; gap: 0 12px;
  align-items: center; padding-right: 10px; overflow-wrap: anywhere; }
.sk-panel .sk-figures { text-align: right; }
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
.sk-panel .jupyter-button.widget-button.sk-answer { border-color: #d13438; background: #d13438;
  color: #fff; }
.sk-panel .sk-variable { padding: 4px 0; border-bottom: 1px solid var(--sk-line); }
.sk-panel .sk-advice { grid-column: 1 / -1; }
.sk-panel .sk-folds { display: flex; flex-wrap: wrap; gap: 2px 8px; margin-bottom: 6px; }
.sk-panel .sk-folds > div { flex: 1 1 96px; max-width: 180px; }
.sk-panel .sk-warning { background: #f2a8182e; }
.sk-panel .sk-alarm { background: #e5484d1f; white-space: pre-wrap; }
.sk-panel .sk-answer:disabled, .sk-panel.jupyter-widgets-disconnected { display: none; }
.sk-panel svg.sk-narrow { display: none; }
@container (max-width: 560px) {
  .sk-panel svg.sk-wide { display: none; }
  .sk-panel svg.sk-narrow { display: block; max-width: 360px; }
  .sk-panel .sk-row { grid-template-columns: minmax(0, 1fr); gap: 0; margin: 3px 0; }
  .sk-panel .sk-row .sk-figures { text-align: left; }
  .sk-panel .sk-variable { flex-wrap: wrap !important; justify-content: flex-end; }
  .sk-panel .sk-variable > .widget-html { flex-basis: 100% !important; }
  .sk-panel .sk-cut { white-space: normal; overflow-wrap: anywhere; }
}
</style>"""

WINDOW = 300  # seconds

Events = Sequence[tuple[float, str, str]]

CLICKS_WAIT = "Clicks wait for the running cell to end, or for its next batch or optimiser step."


class Point(NamedTuple):
    time: float
    process: int
    cache: int


def overview(now: Reading, history: Sequence[Point], events: Events) -> str:
    tiles = [*_gpus(now.usage), _loader(now.loading), _disk(now.usage)]
    timeline = _chart(now.time, history, events)
    return f'{_ram(now)}{timeline}<div class="sk-tiles">{"".join(tiles)}</div>{_folds(now.folds)}'


def dataset(row: CacheReport) -> str:
    hits = "no reads" if row.hit_rate is None else f"{row.hit_rate:.0%} hits"
    held = f"{row.share:.0%} cached · {format_size(row.size)}" if row.cache else "cache off"
    return (
        f'<div class="sk-row"><div>{escape(row.name)} '
        f'<span class="sk-dim">{row.samples:,} samples</span></div>{bar([(row.share, CACHE)], 1)}'
        f'<div class="sk-dim sk-cut sk-figures">{held} · {hits}</div></div>'
    )


def budget(size: int) -> str:
    return f'<span class="sk-dim">Budget</span> <b style="margin-right:8px">{format_size(size)}</b>'


def note(title: str, text: str) -> str:
    stamp = f'<span class="sk-dim">{time.strftime("%H:%M:%S")}</span>'
    return f'<div class="sk-note">{stamp} <b>{escape(title)}</b> {escape(text)}</div>'


def warning(text: str) -> str:
    return f'<div class="sk-note sk-warning">{escape(text)}</div>' if text else ""


def aside(text: str) -> str:
    return f'<span class="sk-dim">{escape(text)}</span>'


def variable(one: Variable, most: int) -> str:
    figures = [f"{format_size(one.ram)} RAM"]
    figures += [f"{format_size(one.gpu)} GPU"] if one.gpu else []
    figures += [f"up {format_size(one.growth)}"] if one.growth >= LEAST_GROWTH_SHOWN else []
    return (
        f'<div class="sk-row"><div class="sk-cut">{escape(one.name)} {aside(one.kind)}</div>'
        f"{bar([(one.ram, KERNEL), (one.gpu, PREFETCH)], most)}"
        f'<div class="sk-dim sk-figures">{" · ".join(figures)}</div>'
        f'<div class="sk-dim sk-advice">{escape(one.advice)}</div></div>'
    )


def stand_in(last: Reading, is_closed: bool = False) -> str:
    """What stays on the page when the panel is not there."""
    use, stamp = last.usage, time.strftime("%H:%M:%S", time.localtime(last.time))
    facts = [
        (f"At {stamp}", f"this kernel used {format_size(use.process)} of {format_size(use.limit)}")
    ]
    if last.verdict:
        facts.append(("Growth", last.verdict))
    if is_closed:
        return markup.card("streamkit: this panel is closed", facts)
    facts.append(("To get it back", "wait for any running cell to end, then run sk.monitor()"))
    return markup.card("streamkit: this panel is closed or out of reach", facts)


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
        "rest of this kernel": (max(0, use.process - use.cache - use.prefetch), KERNEL),
        "others": (max(0, used - use.process), OTHERS),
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


def _tile(title: str, figure: str, aside: str, share: str, detail: str) -> str:
    return (
        f'<div class="sk-tile"><div class="sk-dim sk-cut">{escape(title)}</div><b>{figure}</b> '
        f'<span class="sk-dim">{aside}</span>{share}<div class="sk-dim">{detail}</div></div>'
    )


def _gpus(use: Usage) -> list[str]:
    tiles = []
    for index, gpu in enumerate(use.gpus):
        others = max(0, (gpu.used or 0) - gpu.reserved)
        parts = [
            (gpu.allocated, KERNEL),
            (gpu.reserved - gpu.allocated, PREFETCH),
            (others, OTHERS),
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
    advice = loading.advice and f": {escape(loading.advice)}"
    if not loading.running:
        detail = f"it last waited {loading.waiting:.0%} of the time{advice}"
        return _tile("Loader", "Idle", "", bar([], 1), detail)
    detail = f"waits for data {loading.waiting:.0%} of the time{advice}"
    share = bar([(loading.waiting, PREFETCH)], 1)
    return _tile("Loader", f"{loading.rate:,.0f}", "images/s", share, detail)


def _folds(folds: Sequence[FoldMemory]) -> str:
    if not folds:
        return ""
    most = max(fold.ram + fold.gpu for fold in folds)
    cells = "".join(
        f"<div>{aside(f'fold {fold.fold}')} <b>{format_size(fold.ram)}</b>"
        f"{aside(f' + {format_size(fold.gpu)} GPU') if fold.gpu else ''}"
        f"{bar([(fold.ram, KERNEL), (fold.gpu, PREFETCH)], most)}</div>"
        for fold in folds
    )
    title = aside("In use after each fold, without the cache")
    return f'{title}<div class="sk-folds">{cells}</div>'


def _disk(use: Usage) -> str:
    aside = f"of {format_size(use.disk_budget)}" if use.disk_budget else "turned off"
    share = bar([(use.disk, CACHE)], use.disk_budget)
    return _tile("Disk cache", format_size(use.disk), aside, share, "for what does not fit in RAM")


def _chart(now: float, history: Sequence[Point], events: Events) -> str:
    """This kernel's recent memory, in two widths, since scaling one would shrink its text."""
    wide = _drawn(now, history, events, 728, "sk-wide")
    return wide + _drawn(now, history, events, 280, "sk-narrow")


def _drawn(now: float, history: Sequence[Point], events: Events, width: int, name: str) -> str:
    height, floor, roof = 126, 102, 34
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
        (KERNEL, 0.2, [point.process for point in points]),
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
    peak_anchor = "end" if x(peak.time) > width / 2 else "start"
    period = f"{span / 60:.0f} min" if span > 90 else f"{span:.0f} s"
    shapes += [
        f'<circle cx="{x(peak.time)}" cy="{roof}" r="3" fill="{KERNEL}"/>',
        text(x(peak.time), roof - 6, f"peak {format_size(peak.process)}", peak_anchor, opacity=1),
        text(8, height - 5, f"this kernel, last {period}"),
        f'<text x="{width - 8}" y="{height - 5}" text-anchor="end" opacity=".8">'
        f'<tspan fill="{ALARM}">▲</tspan> release</text>',
    ]
    return f'<svg class="{name}" viewBox="0 0 {width} {height}" role="img">{"".join(shapes)}</svg>'
