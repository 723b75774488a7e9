"""The names that the parts of a dataset go by."""

import re

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_in(name: str) -> str | None:
    """Which split a folder such as ``seg_train`` or ``val2017`` may be."""
    words = re.findall("[a-z]+", name.lower())
    return next((SPLITS[word] for word in words if word in SPLITS), None)


def is_split(name: str, wanted: str) -> bool:
    """Whether a folder, or a file's stem, stands for the split `wanted`, by any of its names."""
    if re.search(rf"(?<![a-z0-9]){re.escape(wanted.lower())}(?![a-z0-9])", name.lower()):
        return True
    return wanted.lower() in SPLITS and split_in(name) == SPLITS[wanted.lower()]
