"""Values as they are quoted in messages."""

from collections.abc import Sequence


def examples(values: Sequence[object], most: int = 5) -> str:
    """The first few values, for a message."""
    shown = ", ".join(_clip(repr(value)) for value in values[:most])
    return shown + (f" and {len(values) - most:,} more" if len(values) > most else "")


def _clip(text: str) -> str:
    return text if len(text) <= 120 else f"{text[:60]}...{text[-50:]}"
