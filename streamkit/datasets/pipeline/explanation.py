"""A pipeline in words."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from streamkit.datasets.pipeline.pipeline import Pipeline
from streamkit.datasets.pipeline.placement import Request, choose_place
from streamkit.datasets.pipeline.sample_loader import CHANGED_IN_A_WORKER
from streamkit.memory.budget.ledger import ledger
from streamkit.transforms.kernels.shrink import EarlyResize, ShrinkForCrop
from streamkit.transforms.plan import Plan
from streamkit.transforms.step import Step
from streamkit.util.optional import opencv
from streamkit.util.text import format_size

# A suggested side is a multiple of this.
_SIDE_STEP = 16


def explain(pipeline: Pipeline) -> str:
    """Which steps are cached, which run for each sample or batch, why, and what would help."""
    sample_loader = pipeline.sample_loader
    plans = [*(one.plan for one in pipeline.stage.replayed), pipeline.plan]
    plan = pipeline.plan
    making = [pipeline.records.explain()]
    if sample_loader.findings.called:
        making = [f"what {making[0]} does before its transform"]
    elif sample_loader.prepare.steps:
        making.append("prepare")
    heads = [step.name for one in (plans[:-1] or plans) for step in one.head]
    replayed = [
        step
        for one in plans[:-1]
        for step in (*one.middle, *(() if plan.options.as_called else one.tail))
    ]
    if pipeline.stage.replays:
        replayed += plan.head
    lines = [_line("cached", ", ".join(making + heads))]
    if each := [*replayed, *plan.middle]:
        lines.append(_line("each sample", _listed(each)))
        lines.append(_line("", f"(caching stops because {_why_not_cached(each[0], plan)})"))
    lines.append(_line("each batch", _listed(plan.tail)))
    lines.append(_line("Loader uses", _where(pipeline)))
    gains = "; ".join(_what_fast_does(pipeline, plans))
    lines.append(_line("fast=True", gains or "changes nothing here"))
    if plan.middle and pipeline.is_seen_to_be_fixed(plan.middle[0]):
        lines.append(_line("prepare=", _what_prepare_would_do(pipeline)))
    cache = pipeline.stage.cache
    if cache and (size := pipeline.decoded_size()) and size > cache.ram_capacity:
        lines.append(_line("size", how_much_fits(pipeline, size)))
    if not_kept := _what_is_not_kept(pipeline):
        lines.append(_line("not kept", not_kept))
    if not sample_loader.policy.caches:
        lines.append("Nothing is kept, because cache=False.")
    return "\n".join(lines)


def how_much_fits(pipeline: Pipeline, size: float | None) -> str:
    """The `size` of its cached samples beside the budgets, and how all could be made to fit."""
    if size is None:
        return "not known until a sample is read"
    cache = pipeline.stage.cache
    ram = cache.ram_capacity if cache else ledger().budget
    about, budget = f"about {format_size(size)}", f"the budget of {format_size(ram)}"
    if size <= ram:
        return f"{about}; fits in {budget}"
    text = f"{about}; at most {ram / size:.0%} fits in {budget}"
    if cache and cache.capacity > ram:
        text += f", and {min(1, cache.capacity / size):.0%} with the disk cache"
    side = math.isqrt(ram // len(pipeline) // 3) // _SIDE_STEP * _SIDE_STEP
    if pipeline.records.lone_images and side:
        return f"{text}. All would fit in RAM with size={side}"
    return f"{text}. All would fit in RAM at {format_size(ram / len(pipeline))} a sample"


def _what_is_not_kept(pipeline: Pipeline) -> str:
    findings = pipeline.sample_loader.findings
    count = int(pipeline.tally.not_kept[pipeline.rows].sum())
    applies = count or pipeline.tally.obstacle == CHANGED_IN_A_WORKER
    reason = findings.obstacle or (pipeline.tally.obstacle if applies else findings.seen)
    if not reason:
        return ""
    which = f"{count:,} of {len(pipeline):,} samples so far" if count else "samples"
    return (
        f"{'any sample' if findings.obstacle else which}, because "
        f"{' or '.join(pipeline.sample_loader.user_code)} {reason}. To keep the files that it "
        "reads, put @sk.cached above the function that reads one"
    )


def _why_not_cached(step: Step, plan: Plan) -> str:
    if plan.options.late_fields and (step.cacheable or plan.options.prepare is not None):
        return f"{step.name} may use the row, and rows share what is cached"
    if step.cacheable:
        return "prepare= or cache_key= says what is cached"
    if step.random:
        return f"{step.name} is random"
    return f"{step.name} ends the 8-bit part" if step.known else f"{step.name} is not a known step"


def _where(pipeline: Pipeline) -> str:
    cold, cached = (
        choose_place(pipeline.work(len(pipeline), is_cached), Request())
        for is_cached in (False, pipeline.stage.cache is not None)
    )
    return str(cold) if cold == cached else f"{cold}; once all is cached, {cached}"


def _what_fast_does(pipeline: Pipeline, plans: Sequence[Plan]) -> Iterator[str]:
    *replayed, plan = (
        Plan(one.transform, dataclasses.replace(one.options, fast=True)) for one in plans
    )
    verb = "uses" if any(one.options.fast for one in plans) else "would use"
    decodes = pipeline.records.lone_images and not pipeline.sample_loader.prepare.steps
    if decodes and plan.spare_resolution and plan.spare_resolution(1 << 16, 1 << 16) > 1:
        yield f"{verb} reduced decoding for large JPEGs"
    if any(isinstance(step, EarlyResize) for one in (*replayed, plan) for step in one.head):
        yield f"{verb} a cached resize ahead of the flips and colour steps"
    if plan.head and isinstance(plan.head[0], ShrinkForCrop):
        yield f"{verb} a smaller cached copy where no crop would be enlarged"
    if kernels := [
        step for one in (*replayed, plan) for step in (*one.head, *one.middle) if step.has_kernel
    ]:
        yield f"{verb} faster kernels for {_listed(kernels)}"
        if opencv() is None:
            yield "most of those need OpenCV: pip install opencv-python-headless"


def _what_prepare_would_do(pipeline: Pipeline) -> str:
    first = pipeline.plan.middle[0].name
    if not pipeline.records.owns_values:
        return f"if {first} is deterministic, call it in __getitem__, before the transform"
    steps = _listed([*pipeline.plan.head, pipeline.plan.middle[0]])
    return f"if {first} is deterministic, moving {steps} there would cache it too"


def _listed(steps: Sequence[Step]) -> str:
    return ", ".join(step.name for step in steps) or "nothing"


def _line(label: str, text: str) -> str:
    return f"{label + ':' if label else '':<17}{text}"
