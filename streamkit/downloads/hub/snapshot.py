"""A repository at one commit: what the Hub lists, and the folder in which its files arrive."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from streamkit import settings
from streamkit.downloads.destination import FOLDER, Destination, downloads_in, key_of
from streamkit.downloads.http import fetcher
from streamkit.downloads.http.hosts import hub_endpoint
from streamkit.downloads.http.link import Link
from streamkit.downloads.http.retry import ATTEMPTS, Backoff, Transient
from streamkit.downloads.hub.layout import HubLayout, layout_of, matching
from streamkit.downloads.hub.repository import CARD_FILES, YAML, Repository
from streamkit.downloads.task import DownloadTask
from streamkit.errors import DownloadError, SourceError
from streamkit.util import files, parsing, progress
from streamkit.util.concurrency import interrupts, stopping, threads

# A README may well start like a web page.
_ANYTHING = {"Accept": "text/html, */*"}
_CONVERTED = re.compile(r"([^/]+)/([^/]+?)(?:-part\d+)?/\d{4,5}\.parquet")

Headers = Mapping[str, str] | None

_VERSION = 2  # of the saved listing
_AT_ONCE = 4
_RECORD = re.compile(r"[0-9a-f]{24}\.json")
_SNAPSHOT = re.compile(r".+--.+-[0-9a-f]{12}")


class HubListing(NamedTuple):
    """A commit's `files`, each with its size and any checksum, and the texts of its `cards`."""

    commit: str
    files: dict[str, tuple[int, str | None]]
    cards: dict[str, str]


@dataclass(frozen=True)
class Snapshot:
    repository: Repository
    listing: HubListing
    folder: Path

    @classmethod
    def known(cls, repository: Repository) -> "Snapshot":
        """The snapshot that was last fetched, which takes no network, or else the latest."""
        return cls._saved(repository) or cls.latest(repository, None, None)

    @classmethod
    def latest(cls, repository: Repository, root: Path | None, headers: Headers) -> "Snapshot":
        """The repository as it is now, or as it was last fetched if the Hub cannot be reached."""
        saved = cls._saved(repository)
        hub = _Hub(repository, headers, attempts=1 if saved else ATTEMPTS)
        try:
            listing = fetcher.run(hub.listing)
        except DownloadError:
            if saved is None:
                raise
            listing = saved.listing
        if root is None:
            root = saved.folder.parent if saved and saved.folder.exists() else _home()
        folder = root / f"{repository.name.replace('/', '--')}-{listing.commit[:12]}"
        return cls(repository, listing, folder.absolute())

    def layout(self, config: str | None, split: str | None = None) -> HubLayout:
        names, where = list(self.listing.files), str(self.repository)
        cards = {name: text.encode() for name, text in self.listing.cards.items()}
        if pattern := self.repository.pattern:
            if not (matches := matching(names, pattern)):
                raise SourceError(
                    f"{where} has no file that matches {pattern!r}. Check the pattern: * stays "
                    "within a folder, and ** does not."
                )
            if split is None and config is None:
                return HubLayout({"train": matches}, is_divided=False)
            return layout_of(matches, cards if config else {}, config, where)
        script = f"{self.repository.name.partition('/')[2]}.py"
        if script in names and not any(b"configs" in text for text in cards.values()):
            raise SourceError(
                f"{where} is built by a loading script, {script}, and no code from a repository "
                f"is run. Try the Hub's converted copy, hf://datasets/{self.repository.name}@~parquet."
            )
        if (layout := layout_of(names, cards, config, where)).mixed:
            raise SourceError(
                f"{where} names its splits as in {layout.mixed!r}, which the Hub and datasets read "
                "otherwise. To go by those names, end the address with /**."
            )
        return layout

    def fetch(
        self,
        names: list[str],
        headers: Headers = None,
        connections: int | str = "auto",
        show: bool = True,
    ) -> None:
        """Download any of `names` that is missing. A file gets its name only once it is whole."""
        try:
            self._remember()
            missing = list(filter(self._lacks, dict.fromkeys(names)))
        except OSError as error:
            raise DownloadError(
                f"Could not save {self.repository} in {self.folder}: {error.strerror or error}. "
                "Pass sk.download a folder that can be written."
            ) from error
        if tasks := [self._task(name, headers, connections) for name in missing]:
            total = sum(self.listing.files[name][0] for name in missing)
            _run(tasks, total, str(self.repository), show)

    def _lacks(self, name: str) -> bool:
        path, (size, checksum) = self.folder / name, self.listing.files[name]
        if name in self.listing.cards:
            return False
        if size == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            return path.stat().st_size > 0
        if not path.is_file() or path.stat().st_size != size:
            return True
        address = Link(self.repository.file(self.listing.commit, name)).address
        return not Destination(path.parent, [address], stopping.check).is_sound(path.name, checksum)

    def _task(self, name: str, headers: Headers, connections: int | str) -> DownloadTask:
        url = self.repository.file(self.listing.commit, name)
        return DownloadTask(
            url, self.folder / name, self.listing.files[name][1], headers, connections
        )

    def _remember(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        # With these, the folder has the same splits when it is opened by its path.
        for name, text in self.listing.cards.items():
            card = self.folder / name
            if not card.is_file() or card.read_bytes() != text.encode():
                card.write_bytes(text.encode())
        if self._saved(self.repository) != self:
            with files.atomic_write(_record_of(self.repository)) as file:
                file.write(json.dumps([_VERSION, os.fspath(self.folder), *self.listing]).encode())

    @classmethod
    def _saved(cls, repository: Repository) -> "Snapshot | None":
        with contextlib.suppress(OSError, ValueError):
            version, folder, commit, listed, cards = json.loads(_record_of(repository).read_bytes())
            if version == _VERSION:
                listed = {name: tuple(facts) for name, facts in listed.items()}
                return cls(repository, HubListing(commit, listed, cards), Path(folder))
        return None


def written_in(root: Path) -> Iterator[Path]:
    """The files that this or an earlier release may have written in the default folder, `root`.

    Downloads have receipts. Cards and empty files have none, and are known by their names.
    """
    recorded, without_receipt = set(), set(CARD_FILES)
    for record in (path for path in root.iterdir() if _RECORD.fullmatch(path.name)):
        with contextlib.suppress(OSError, ValueError):
            match json.loads(record.read_bytes()):
                case [int(), str(place), str(), dict(listed), _]:
                    recorded.add(Path(place).name)
                    without_receipt |= {name for name, (size, _) in listed.items() if not size}
                    yield record
    for folder in root.iterdir():
        if _SNAPSHOT.fullmatch(folder.name) and not folder.is_symlink():
            states = list(folder.rglob(FOLDER))
            for state in states:
                yield from downloads_in(state.parent)
            if states or folder.name in recorded:
                for path in filter(Path.is_file, (folder / name for name in without_receipt)):
                    if path.name in CARD_FILES or not path.stat().st_size:
                        yield path


class _Hub:
    """Asks the Hub about one repository, making each request up to `attempts` times."""

    def __init__(self, repository: Repository, headers: Headers, attempts: int) -> None:
        self._repository = repository
        self._headers = {**_ANYTHING, **(headers or {})}
        self._attempts = attempts

    def listing(self) -> HubListing:
        commit = self._commit()
        listed = dict(self._files(commit))
        cards = {
            name: self._get(self._repository.file(commit, name))[0].decode(errors="replace")
            for name in CARD_FILES
            if name in listed
        }
        if self._repository.revision == "refs/convert/parquet":
            cards[YAML] = _card_of_a_converted_copy(sorted(listed))
        return HubListing(commit, listed, cards)

    def _commit(self) -> str:
        """The commit that the revision stands at, which the reply for any file names."""
        repository = self._repository
        if re.fullmatch(r"[0-9a-f]{40}", repository.revision):
            return repository.revision
        for path, _ in self._files(repository.revision):
            link = self._get(repository.file(repository.revision, path), most=0)[2]
            if link.commit is None:
                raise DownloadError(f"{hub_endpoint()} names no commit. Check HF_ENDPOINT.")
            return link.commit
        raise DownloadError(f"{repository} holds no files. Check its name and revision.")

    def _files(self, revision: str) -> Iterator[tuple[str, tuple[int, str | None]]]:
        name = self._repository.name
        tree = f"{hub_endpoint()}/api/datasets/{name}/tree/{quote(revision, safe='')}"
        url, seen, count = f"{tree}?recursive=true", set(), 0
        while url not in seen:
            seen.add(url)
            page, following, _ = self._get(url)
            for path, facts in self._entries(page):
                if (count := count + 1) > settings.limit("max_members"):
                    raise self._odd("more files than sk.configure(max_members=...) allows")
                yield path, facts
            if following is None:
                return
            # A mirror's pages may name the origin, which must not be sent the mirror's token.
            url = f"{tree}?{urlsplit(following).query}"
        raise self._odd("pages that go round in a circle")

    def _get(self, url: str, most: int = parsing.LARGEST_OTHER) -> tuple[bytes, str | None, Link]:
        """Up to about `most` bytes of the body, the URL of the next page, and the link used."""
        link = Link(url, self._headers)

        def attempt() -> tuple[bytes, str | None, Link]:
            with contextlib.closing(link), link.get() as reply:
                following = re.search(r'<([^>]*)>;\s*rel="?next', reply.headers.get("Link", ""))
                return reply.peek(most) if most else b"", following and following[1], link

        try:
            return Backoff(self._attempts).persist(attempt)
        except Transient as error:
            raise DownloadError(
                f"Could not list {self._repository}: {error}. Check the network, and run the "
                "call again."
            ) from None

    def _entries(self, page: bytes) -> Iterator[tuple[str, tuple[int, str | None]]]:
        try:
            for entry in parsing.parse_json(page, f"The listing of {self._repository}"):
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


def _card_of_a_converted_copy(names: list[str]) -> str:
    """A card that declares the configs and splits for which the converted copy has folders."""
    configs: dict[str, dict[str, list[str]]] = {}
    for match in filter(None, map(_CONVERTED.fullmatch, names)):
        configs.setdefault(match[1], {}).setdefault(match[2], []).append(match[0])
    declared = [{"config_name": name, "data_files": splits} for name, splits in configs.items()]
    return json.dumps({"configs": declared}, ensure_ascii=False)


def _home() -> Path:
    if (folder := settings.scratch("hub")) is None:
        raise DownloadError(f"{settings.home()} cannot be written. Set sk.configure(home=...).")
    return folder


def _record_of(repository: Repository) -> Path:
    return _home() / f"{key_of(f'{hub_endpoint()} {repository}')}.json"


@interrupts.shielded()
def _run(tasks: list[DownloadTask], total: int, name: str, show: bool) -> None:
    """Run the tasks a few at a time, under one progress bar."""
    stop, waiting = stopping.Stop(), iter(tasks)

    def work() -> None:
        try:
            for task in waiting:
                stopping.check()
                task.run(stopping.check)
        except stopping.Stopped:
            pass  # whoever set the stop has the reason
        except BaseException:
            stop.set()
            raise

    with progress.bar(name, total, show=show) as bar:
        helpers = [threads.Helper(work, "download", stop) for _ in tasks[:_AT_ONCE]]
        try:
            while not all(helper.future.done() for helper in helpers):
                stopping.sleep(stopping.GLANCE)
                bar.update(sum(task.done for task in tasks) - bar.n)
        finally:
            stop.set()
            for helper in helpers:
                helper.join()
    for helper in helpers:
        helper.future.result()
