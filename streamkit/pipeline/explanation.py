"""A pipeline in words."""

from collections.abc import Sequence

from streamkit.pipeline.pipeline import Pipeline
from streamkit.transforms.step import Step


def explain(pipeline: Pipeline) -> str:
    """Which steps are cached, which run for each sample or batch, and why."""
    origin, plan = pipeline.origin, pipeline.plan
    cached = [origin.records.explain(), *["prepare"] * bool(origin.prepare.steps)]
    lines = [_line("cached", ", ".join(cached + [step.name for step in plan.head]))]
    if plan.middle:
        lines.append(_line("each sample", _listed(plan.middle)))
        lines.append(_line("", f"(caching stops because {_why_not_cached(plan.middle[0])})"))
    lines.append(_line("each batch", _listed(plan.tail)))
    code = pipeline.user_code()
    where = f"worker processes, because of {', '.join(code)}" if code else "threads"
    lines.append(_line("Loader uses", where))
    if not origin.policy.enabled:
        lines.append("Nothing is kept, because cache=False.")
    return "\n".join(lines)


def _why_not_cached(step: Step) -> str:
    if step.cacheable:
        return "prepare= or cache_key= says what is cached"
    if step.random:
        return f"{step.name} is random"
    return f"{step.name} ends the 8-bit part" if step.known else f"{step.name} is not a known step"


def _listed(steps: Sequence[Step]) -> str:
    return ", ".join(step.name for step in steps) or "nothing"


def _line(label: str, text: str) -> str:
    return f"{label + ':' if label else '':<17}{text}"
