"""Text from bytes, and values and sizes as messages show them."""

import json
from collections.abc import Sequence

from streamkit.errors import LabelError


def format_size(size: float) -> str:
    """Show bytes in binary units, to three figures."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            digits = 0 if unit == "B" or abs(size) >= 100 else 1 if abs(size) >= 10 else 2
            return f"{size:.{digits}f} {unit}"
        size /= 1024
    return f"{size:.2f} TiB"


def decode_text(data: bytes, name: str, encoding: str | None = None) -> str:
    """The text of the file `name`: in `encoding`, or else in UTF-8, UTF-16 or UTF-32.

    Other encodings are never guessed, since no detector is right on short files.
    """
    try:
        return data.decode(encoding or json.detect_encoding(data)).removeprefix("\ufeff")
    except UnicodeError as error:
        raise LabelError(
            f"{name} is not text in {encoding or 'UTF-8, UTF-16 or UTF-32'} ({error}). Save it as "
            'UTF-8, or name its encoding, as in encoding="cp1252" for a file from Excel.'
        ) from None
    except LookupError:
        raise ValueError(f"encoding={encoding!r}, given for {name}, is not known.") from None


def examples(values: Sequence[object], most: int = 5) -> str:
    """The first few values, for a message."""
    shown = ", ".join(_clip(repr(value)) for value in values[:most])
    return shown + (f" and {len(values) - most:,} more" if len(values) > most else "")


def _clip(text: str) -> str:
    return text if len(text) <= 120 else f"{text[:60]}...{text[-50:]}"


def is_arrow_text(kind: object) -> bool:
    """Whether this is one of Arrow's types for text."""
    return str(kind) in ("string", "large_string", "string_view")
