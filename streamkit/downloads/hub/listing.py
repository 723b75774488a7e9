"""What a repository holds at one commit, as the Hub lists it."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from urllib.parse import quote

from streamkit import settings
from streamkit.downloads.hub.address import Repository
from streamkit.errors import DownloadError
from streamkit.net.hosts import hub_endpoint
from streamkit.net.link import Link
from streamkit.net.retry import Backoff, Transient
from streamkit.util import structured

# A README may well start like a web page.
_ANYTHING = {"Accept": "text/html, */*"}

Headers = Mapping[str, str] | None


class Listing(NamedTuple):
    """`files` has the size of each, and the checksum of the large ones."""

    commit: str
    files: dict[str, tuple[int, str | None]]
    readme: str


def list_repository(repository: Repository, headers: Headers, patient: bool) -> Listing:
    """Without `patient`, each request is tried once."""
    hub = _Hub(repository, headers, patient)
    commit = hub.commit()
    files = dict(hub.files(commit))
    readme = hub.get(repository.file(commit, "README.md"))[0] if "README.md" in files else b""
    return Listing(commit, files, readme.decode(errors="replace"))


class _Hub:
    def __init__(self, repository: Repository, headers: Headers, patient: bool) -> None:
        self._repository = repository
        self._headers = {**_ANYTHING, **(headers or {})}
        self._patient = patient

    def commit(self) -> str:
        """Any of its files tells which commit a branch stands at."""
        repository = self._repository
        if re.fullmatch(r"[0-9a-f]{40}", repository.revision):
            return repository.revision
        for path, _ in self.files(repository.revision):
            link = self.get(repository.file(repository.revision, path), most=0)[2]
            if link.commit is None:
                raise DownloadError(f"{hub_endpoint()} names no commit. Check HF_ENDPOINT.")
            return link.commit
        raise DownloadError(f"{repository} holds no files. Check its name and revision.")

    def files(self, revision: str) -> Iterator[tuple[str, tuple[int, str | None]]]:
        tree = f"{hub_endpoint()}/api/datasets/{self._repository.name}/tree/"
        url, seen, count = f"{tree}{quote(revision, safe='')}?recursive=true", set(), 0
        while url not in seen:
            seen.add(url)
            page, following, _ = self.get(url)
            for path, facts in self._entries(page):
                if (count := count + 1) > settings.limit("max_members"):
                    raise self._odd("more files than sk.configure(max_members=...) allows")
                yield path, facts
            if following is None:
                return
            if not (url := following).startswith(f"{hub_endpoint()}/api/"):
                raise self._odd("a next page on another host")
        raise self._odd("pages that go round in a circle")

    def get(self, url: str, most: int = structured.LARGEST_OTHER) -> tuple[bytes, str | None, Link]:
        """Up to about `most` bytes of the body, and the URL of the next page."""
        link, backoff = Link(url, self._headers), Backoff()
        while True:
            try:
                with link.get() as reply:
                    following = re.search(r'<([^>]*)>;\s*rel="?next', reply.headers.get("Link", ""))
                    return reply.peek(most) if most else b"", following and following[1], link
            except Transient as error:
                if not (self._patient and backoff.failed(error)):
                    raise DownloadError(
                        f"Could not list {self._repository}: {error}. Check the network, and "
                        "run the call again."
                    ) from None
            finally:
                link.close()

    def _entries(self, page: bytes) -> Iterator[tuple[str, tuple[int, str | None]]]:
        try:
            for entry in structured.parse_json(page, f"The listing of {self._repository}"):
                if entry["type"] == "file":
                    digest = (entry.get("lfs") or {}).get("oid", "")
                    checksum = f"sha256:{digest}" if re.fullmatch("[0-9a-f]{64}", digest) else None
                    yield self._safe(entry["path"]), (int(entry["size"]), checksum)
        except (TypeError, KeyError, ValueError, AttributeError):
            raise self._odd("entries that are not understood") from None

    def _safe(self, path: str) -> str:
        if {"", ".", ".."} & set(path.split("/")) or re.search(r"[\\\0]|^\w:", path):
            raise self._odd(f"the path {path!r}, which would lead out of its folder")
        return path

    def _odd(self, fault: str) -> DownloadError:
        return DownloadError(f"The listing of {self._repository} has {fault}. Check the address.")
