"""Tables and a plot from the figures of `benchmarks.compare`."""

from statistics import median

from benchmarks.contenders import LIMITS, OURS, PEERS

SIZE, EXACT, PLAIN, QUARTER, FAST = OURS
FFCV = ["FFCV raw", "FFCV JPEG"]
SECONDS = ("set-up", "first batch", "whole job")
# What is compared, who, against the best of whom, and on which workloads.
COMPARISONS = [
    ("whole job", SIZE, PEERS, ("faces", "photos", "camera")),
    ("later epochs", SIZE, FFCV[:1], ("faces", "photos")),
    ("later epochs", SIZE, FFCV, ("augmented",)),
    ("later epochs", FAST, FFCV[:1], ("augmented",)),
    ("later epochs", EXACT, FFCV[:1], ("augmented",)),
    ("first epoch", SIZE, ["ImageFolder"], ("faces", "photos", "camera", "mosaic")),
    ("first epoch", EXACT, ["ImageFolder"], ("faces", "photos", "camera")),
    ("later epochs", PLAIN, ["ImageFolder"], ("faces", "photos")),
    ("later epochs", QUARTER, ["ImageFolder"], ("photos",)),
    ("first batch", SIZE, PEERS, ("faces", "photos", "camera")),
]


def spread(values, form):
    middle = format(median(values), form)
    return middle if len(values) == 1 else f"{middle} ({min(values):{form}}–{max(values):{form}})"


def ratios(results):
    yield "| Measure | Workload | Against | Times as fast |\n|---|---|---|---|"
    for measure, ours, rivals, workloads in COMPARISONS:
        for workload in workloads:
            found = results.get(workload, {})
            speeds = {
                name: [run[measure] ** (-1 if measure in SECONDS else 1) for run in runs]
                for name, runs in found.items()
                if name not in LIMITS
            }
            if ours in found and (present := [name for name in rivals if name in found]):
                best = max(present, key=lambda name: median(speeds[name]))
                theirs = speeds[best] * len(speeds[ours])  # a single run stands for every round
                each = [a / b for a, b in zip(speeds[ours][::-1], theirs[::-1], strict=False)]
                row = f"{measure.capitalize()}, {ours}", workload, best, spread(each, ".2f")
                yield f"| {' | '.join(row)} |"


def figures(found):
    yield (
        "| Loader | Set-up, s | First batch, s | First epoch, images/s | Later epochs, images/s "
        "| Whole job, s | RAM, MiB | Disk, MiB |\n|---|---|---|---|---|---|---|---|"
    )
    for name in (name for name in OURS | PEERS if name in found):
        column = {key: [run[key] for run in found[name]] for key in found[name][0]}
        cells = [f"{median(column[key]):.2f}" for key in SECONDS[:2]]
        cells += [spread(column[key], ",.0f") for key in ("first epoch", "later epochs")]
        cells += [spread(column["whole job"], ".1f")]
        cells += [f"{median(column[key]) / 2**20:,.0f}" for key in ("RAM", "disk")]
        yield f"| {name} | {' | '.join(cells)} |"
    for name in (name for name in LIMITS if name in found):
        rate = median(run["later epochs"] for run in found[name])
        yield f"| *{name}* | | | | {rate:,.0f} | | | |"


def plot(results, path):
    import matplotlib.pyplot as plt

    shown = [name for name in ("faces", "photos", "camera") if name in results]
    figure, axes = plt.subplots(1, len(shown), figsize=(4.2 * len(shown), 3.6), squeeze=False)
    for axis, workload in zip(axes[0], shown, strict=True):
        runs = {n: r for n, r in results[workload].items() if n in (SIZE, EXACT, *PEERS)}
        whole = {name: median(run["whole job"] for run in runs[name]) for name in runs}
        names = sorted(whole, key=whole.get, reverse=True)
        colours = ["#1a73e8" if name in OURS else "#b0b7c0" for name in names]
        axis.bar_label(axis.barh(names, list(map(whole.get, names)), color=colours), fmt=" %.1f")
        axis.set(title=workload, xlabel="seconds from the zip through three epochs")
        axis.spines[["top", "right"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(path, dpi=110)


def write(results, folder):
    lines = list(ratios(results))
    for workload, found in results.items():
        lines += ["", f"### {workload.capitalize()}", "", *figures(found)]
    print(text := "\n".join(lines))
    (folder / "tables.md").write_text(text + "\n")
    if results.keys() & {"faces", "photos", "camera"}:
        plot(results, folder / "plot.png")
