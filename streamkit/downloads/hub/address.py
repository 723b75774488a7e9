"""The address of a dataset repository."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

_NAME = r"\w[\w.-]*"
_ADDRESS = re.compile(
    rf"(?:hf://|https://(?:huggingface\.co|hf\.co)/)datasets/({_NAME}/{_NAME})"
    r"(?:(?:@|/tree/)(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/|/([^#]*\*[^#]*))?"
)


class Repository(NamedTuple):
    """With a `pattern`, only the files that match it are meant."""

    name: str
    revision: str
    pattern: str

    @classmethod
    def at(cls, address: object) -> "Repository | None":
        """None for anything else, such as the address of one of its files."""
        match = _ADDRESS.fullmatch(address.strip()) if isinstance(address, str) else None
        if match is None or re.search(r"\.(zip|tar)/", match[3] or ""):
            return None
        revision = "refs/convert/parquet" if match[2] == "~parquet" else unquote(match[2] or "main")
        return cls(match[1], revision, match[3] or "")

    def file(self, revision: str, path: str) -> str:
        return f"hf://datasets/{self.name}@{quote(revision, safe='')}/{quote(path)}"

    def __str__(self) -> str:
        return f"hf://datasets/{self.name}" + f"@{self.revision}" * (self.revision != "main")
