"""A pasted URL as something to send GET requests to."""

import hashlib
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType
from urllib.parse import unquote, urljoin, urlsplit

from streamkit.downloads.http import credentials, pages
from streamkit.downloads.http.connection import Connections, Refused, Reply, timestamp
from streamkit.downloads.http.hosts import header_text, host_for, name_in_disposition
from streamkit.downloads.http.retry import Transient
from streamkit.errors import DownloadError
from streamkit.util.concurrency.forking import PerProcess

_HOPS = 20
_LISTING_BYTES = 8 * 1024 * 1024
_LOGIN = re.compile(r"/(log.?in|sign.?in|ServiceLogin|sso|oauth2?)\b", re.I)
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[\t\x20-\x7e\xa0-\xff]*", re.A)


def can_download(text: str) -> bool:
    return bool(re.match(r"\s*(https?|hf|kaggle)://", text, re.I))


class _Unauthorized(Refused):
    """A refusal that credentials might change."""


class _BadLogin(_Unauthorized):
    """The credentials are missing, or are not valid."""


class _RateLimited(Transient):
    """Too many requests, of which hosts allow more to those who have logged in."""


class Link:
    """What the user pasted. Safe from any thread or forked child, and picklable.

    `shown` and `address` hold no secrets. `name` and `checksum` improve after a `get`.

    Example::

        link = Link("hf://datasets/owner/name/train.zip")
        with link.get({"Range": "bytes=-65536"}) as reply:
            start, stop, total = reply.range
    """

    def __init__(self, url: str, headers: Mapping[str, str] | None = None) -> None:
        url = url.strip()
        self._headers = {str(k).title(): str(v).strip() for k, v in (headers or {}).items()}
        if not can_download(url) or not _origin(url):
            # It cannot be parsed, so there is no telling which part of it is a password.
            raise DownloadError(
                f"Cannot download {re.sub(r'(?s).*@|[?#].*', '...', url)!r}: it is not a "
                "valid URL. Pass one that starts with https://, http://, hf:// or kaggle://."
            )
        parts = urlsplit(url)
        if "@" in parts.netloc:
            login = credentials.basic(unquote(parts.username or ""), unquote(parts.password or ""))
            self._headers.setdefault("Authorization", login)
            parts = parts._replace(netloc=parts.netloc.rpartition("@")[2])
        self.shown = f"{parts.scheme}://{parts.netloc}{parts.path.partition(';')[0]}"
        try:
            if self._headers.keys() & {"Range", "If-Range"}:
                raise Refused("streamkit sets Range and If-Range itself. Take them out of headers.")
            if not all(_HEADER.fullmatch(f"{k}:{v}") for k, v in self._headers.items()):
                raise Refused("a header holds a line break or an odd character. Check headers.")
            self._host = host_for(parts)
        except Refused as error:
            raise DownloadError(f"Cannot download {self.shown}: {error}") from None
        self.shown = self._host.shown or self.shown
        self.address = hashlib.sha256(self._host.url.encode(errors="replace")).hexdigest()
        self.name = self._host.name
        self.longer_name = self._host.longer_name
        self.checksum: str | None = None
        # Where the last request ended, which saves the redirects until it stops working.
        self._final: str | None = None
        # The size and validator of the version whose first bytes are known to be data.
        self._vetted: tuple[int | None, str | None] | None = None
        self._serving: set[str] = set()  # URLs that might have signed, but gave the file itself
        self._found: dict[bool, str | None] = {}
        self._connections = PerProcess(Connections)

    def get(self, headers: Mapping[str, str] = MappingProxyType({})) -> Reply:
        """One attempt, giving a 200, 206 or 416 that is about the file itself."""
        try:
            if final := self._final:
                try:
                    return self._follow(final, headers, self.checksum)
                except Refused:  # hosts have many ways to say that a signed URL has expired
                    self._final = None
                except Transient:
                    self._final = None
                    raise
            try:
                return self._start(headers)
            except _BadLogin:
                if not self._found.get(False):
                    raise
                # A saved login that has expired gets even public files refused.
                self._found[False] = None
                with suppress(_Unauthorized):
                    return self._start(headers)
                self._found.pop(False, None)
                raise
        except Refused as error:
            message = f"Cannot download {self.shown}: {error}"
        raise DownloadError(message)

    def _start(self, headers: Mapping[str, str]) -> Reply:
        """Follow the link from its start, with a notebook's secret if it fails without."""
        try:
            return self._follow(self._host.url, headers, None)
        except (_Unauthorized, _RateLimited):
            if self._authorization() or not self._authorization(ask=True):
                raise
        try:
            return self._follow(self._host.url, headers, None)
        except _Unauthorized:
            credentials.forget_secrets()
            raise

    @property
    def version(self) -> str | None:
        """What stands for the content on every server that may answer, if the host has said."""
        return self.checksum if (self.checksum or "").startswith("sha256:") else None

    @property
    def commit(self) -> str | None:
        """The commit of the repository that the file is in, once the host has answered."""
        return self._host.commit

    def close(self) -> None:
        """Drop the connections, and any credentials but those that would need another prompt."""
        self._found = {ask: found for ask, found in self._found.items() if ask and found}
        self._connections.forget()

    def __getstate__(self) -> dict[str, object]:
        # A pickle may be saved, so tokens that we found and signed URLs stay out of it.
        return self.__dict__ | {"_found": {}, "_final": None}

    def __repr__(self) -> str:
        return f"Link({self.shown!r})"

    def _follow(self, url: str, headers: Mapping[str, str], checksum: str | None) -> Reply:
        visited: list[str] = []
        while len(visited) < _HOPS and visited.count(url) < 3:
            visited.append(url)
            reply = self._ask(url, headers)
            try:
                checksum = self._host.vouched(url, reply) or checksum
                following = self._next(reply, visited)
                if following is None:
                    self._accept(reply, visited)
                    self.checksum = checksum
                    if len(visited) > 1:
                        self._final = url
                    return reply
            except BaseException:
                reply.close()
                raise
            reply.discard()
            url = following
        raise Refused(f"the host keeps redirecting or asking to confirm. {self._host.advice}")

    def _ask(self, url: str, headers: Mapping[str, str]) -> Reply:
        """Send a request, but without its range if the reply may be a URL signed for that alone."""
        if "Range" in headers and self._host.signs(url) and url not in self._serving:
            reply = self._send(url, {})
            if reply.status != 200:
                return reply
            reply.discard()
            self._serving.add(url)
        return self._send(url, headers)

    def _send(self, url: str, headers: Mapping[str, str]) -> Reply:
        own: dict[str, str] = {}
        home = _origin(self._host.url)
        if home and _origin(url) in (home, ("https", home[1], 443) if home[2] == 80 else home):
            own = dict(self._headers)
            if authorization := self._authorization():
                own["Authorization"] = authorization
        return self._connections().send(url, {**own, **headers})

    def _authorization(self, ask: bool = False) -> str | None:
        find = self._host.find_credentials
        if "Authorization" in self._headers or find is None:
            return self._headers.get("Authorization")
        if ask not in self._found:
            self._found[ask] = find(ask)
        found = self._found.get(False) or self._found.get(True)
        if found and not _HEADER.fullmatch(f"Authorization:{found}"):
            raise Refused("the saved token holds a line break or an odd character. Set it again.")
        return found

    def _next(self, reply: Reply, visited: list[str]) -> str | None:
        """Where `reply` sends us, or None if it claims to be the file."""
        url = visited[-1]
        if reply.status in (301, 302, 303, 307, 308) and "Location" in reply.headers:
            following: str | None = header_text(reply.headers["Location"])
        elif reply.status in (200, 206, 416):
            following = self._host.step(url, reply, lambda: self._whole(url, reply))
        else:
            raise self._failure(reply, visited)
        if following is None:
            return None
        with suppress(ValueError):
            following = urljoin(url, following)
            if following.lower().startswith(("http://", "https://")) and _origin(following):
                return following
        raise Refused("the host redirects to something that is not an HTTP URL. Check the link.")

    def _whole(self, url: str, reply: Reply) -> str:
        if reply.status == 200:
            return reply.peek(_LISTING_BYTES).decode(errors="replace")
        with self._send(url, {}) as again:
            if again.status != 200:
                raise self._failure(again, [url])
            return self._whole(url, again)

    def _accept(self, reply: Reply, visited: list[str]) -> None:
        """Raise unless `reply` is about the file; then take the file's name from it."""
        url = visited[-1]
        sent = name_in_disposition(reply.headers.get("Content-Disposition", ""))
        name = self._host.final_name(url, sent)
        content_type = reply.headers.get("Content-Type", "").lower()
        # A redirect to quota.html must not make a page welcome, so the last URL has no say.
        wants_page = pages.is_html_name(sent or self._host.name)
        wants_page = wants_page or "text/html" in self._headers.get("Accept", "")
        login = _LOGIN.search(urlsplit(url).path) and not _LOGIN.search(self._host.url)
        text = self._opening(url, reply, "html" in content_type and not wants_page)
        kind = pages.kind_of(text, sent or self._host.name or name, content_type, bool(sent))
        if kind == pages.POINTER:
            raise Refused(
                f"the host sent {kind} in place of the file. Pass the URL of the file's page on "
                "GitHub or Hugging Face, or fetch it with `git lfs pull`."
            )
        if kind and (kind != pages.HTML or not wants_page or (login and not sent)):
            said = self._quote(text, visited)
            error = _Unauthorized if login or kind == pages.ERROR else Refused
            raise error(f"the host sent {kind} in place of the file{said}. {self._host.advice}")
        if reply.status != 416:
            self.name = name or self.name

    def _opening(self, url: str, reply: Reply, suspect: bool) -> str:
        """The first bytes of what is at `url`, wherever in it `reply` starts."""
        if reply.status == 200 or (reply.status == 206 and not reply.range):
            return pages.opening(reply)
        start, stop, total = reply.range or (0, 0, None)
        version = (total, reply.validator)
        if start == 0 and stop >= min(total or 1024, 1024):
            text = pages.opening(reply)
        elif version == self._vetted or not (suspect or 0 < (total or 0) <= pages.PAGE_BYTES):
            return ""
        else:
            # The host may have applied the range to a page. Bytes from the middle cannot tell,
            # as an archive may well hold HTML.
            with self._send(url, {"Range": f"bytes=0-{pages.PAGE_BYTES - 1}"}) as first:
                if first.status not in (200, 206, 416):
                    raise self._failure(first, [url])
                text = pages.opening(first) if first.status != 416 else ""
                first.discard()
        if not pages.kind_of(text, self.name, "html", False):
            self._vetted = version
        return text

    def _failure(self, reply: Reply, visited: list[str]) -> Exception:
        text = ""
        with suppress(Transient):
            text = reply.peek(pages.PAGE_BYTES).decode(errors="replace")
        said = self._quote(reply.headers.get("X-Error-Message") or text, visited)
        status = reply.status
        message = f"the host answered HTTP {status}{said}"
        if reply.headers.get("X-Error-Code") == "GatedRepo":
            message += " (the repository is gated)"
        if status == 500 and urlsplit(visited[-1]).netloc.startswith("drive."):
            message += " (for a Doc, Sheet or Slides file, paste its docs.google.com link)"
        if status == 429:
            return _RateLimited(message, _wait(reply))
        if status == 408 or status >= 500:
            return Transient(message, _wait(reply))
        if status in (400, 403, 410) and "expired" in said.lower():
            if len(visited) > 1:  # asking again gives a new signature
                return Transient(message)
            if urlsplit(visited[0]).query:
                return Refused(f"{message}. The link has expired: get a new one from its source.")
        error = {401: _BadLogin, 403: _Unauthorized, 404: _Unauthorized}.get(status, Refused)
        return error(f"{message}. {self._host.advice}")

    def _quote(self, text: str, visited: list[str]) -> str:
        values = [*self._headers.values(), *filter(None, self._found.values())]
        said = credentials.scrub(pages.quote(text), values, [self._host.url, *visited])
        if len(said) > 400:
            said = f"{said[:400]}..."
        return f': "{said}"' if said else ""


def _origin(url: str) -> tuple[str, str, int] | None:
    with suppress(ValueError):
        parts = urlsplit(url)
        # Parsers disagree about where a host with a backslash ends.
        if parts.hostname and not re.search(r"[\s\\]", parts.netloc):
            return parts.scheme, parts.hostname, parts.port or (80, 443)[parts.scheme == "https"]
    return None


def _wait(reply: Reply) -> float | None:
    """The seconds that a failed reply asks us to wait."""
    headers = reply.headers
    now = timestamp(headers.get("Date", "")) or time.time()
    after = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", after):
        return float(after)
    if (until := timestamp(after)) is not None:
        return max(0, until - now)
    # Rate-limit headers come with every reply, and mean a wait only when the limit is hit.
    if reply.status == 429:
        if match := re.search(r"\b(?:t|reset)=(\d+)", headers.get("RateLimit", "")):
            return float(match[1])
        if match := re.fullmatch(r"\d+", headers.get("X-RateLimit-Reset", "")):
            reset = float(match[0])
            return max(0, reset - now) if reset > 1e9 else reset
    return None
