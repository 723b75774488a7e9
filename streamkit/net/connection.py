"""Single HTTP requests over kept-alive connections. Nothing here follows a redirect."""

import logging
import os
import threading
from collections.abc import Mapping

import requests
from requests.adapters import HTTPAdapter
from requests.cookies import RequestsCookieJar, extract_cookies_to_jar
from requests.structures import CaseInsensitiveDict

from streamkit import __version__
from streamkit.net.reply import Reply
from streamkit.net.retry import Transient

CONNECT_TIMEOUT = 15.0
READ_TIMEOUT = 60.0

_thread = threading.local()


class Refused(Exception):
    """A failure that trying again will not cure. `Link` makes a `DownloadError` of it."""


def _outside_our_requests(record: logging.LogRecord) -> bool:
    return not getattr(_thread, "sending", False)


class Connections:
    """The connections and cookies of one link in one process.

    A `requests.Session` is not used: it reads a redirect's whole body, lets `.netrc` replace the
    caller's Authorization, and is not safe across threads.
    """

    def __init__(self) -> None:
        self._adapter = HTTPAdapter(pool_maxsize=32)
        self._cookies = RequestsCookieJar()
        self._lock = threading.Lock()
        # urllib3 logs each URL with its query, which is where signatures and keys are.
        for name in ("urllib3.connectionpool", "urllib3.connection", "urllib3.response"):
            logging.getLogger(name).addFilter(_outside_our_requests)

    def send(self, url: str, headers: Mapping[str, str]) -> Reply:
        _thread.sending = True
        try:
            return self._send(url, headers)
        except Exception as error:
            failure = _explain(error)
        finally:
            _thread.sending = False
        # Raised outside the handler, so that the library's error and its URL are not chained.
        raise failure

    def close(self) -> None:
        self._adapter.close()

    def _send(self, url: str, headers: Mapping[str, str]) -> Reply:
        sent = CaseInsensitiveDict({"User-Agent": f"streamkit/{__version__}", "Accept": "*/*"})
        sent.update(headers)
        sent["Accept-Encoding"] = "identity"
        with self._lock:
            request = requests.Request("GET", url, sent, cookies=self._cookies).prepare()
        response = self._adapter.send(
            request,
            stream=True,
            timeout=(CONNECT_TIMEOUT, READ_TIMEOUT),
            verify=os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE") or True,
            proxies=requests.utils.get_environ_proxies(url),
        )
        with self._lock:
            extract_cookies_to_jar(self._cookies, request, response.raw)
        return Reply(response.status_code, response.headers, response.raw)


def _explain(error: Exception) -> Exception:
    """Say what went wrong in our own words, because the library's hold the URL."""
    text = str(error)
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return Refused(
            "the host's TLS certificate could not be verified. "
            "If it is signed by your own authority, set REQUESTS_CA_BUNDLE to that certificate."
        )
    if isinstance(error, requests.Timeout):
        return Transient("the connection timed out")
    if isinstance(error, requests.exceptions.ProxyError):
        return Transient("the proxy could not be reached, or refused the connection")
    if isinstance(error, requests.exceptions.SSLError):
        return Transient("the TLS connection failed")
    if "NameResolutionError" in text:
        return Transient("the host's name was not found (check the URL, and that internet is on)")
    if isinstance(error, requests.ConnectionError):
        return Transient(f"the connection was {'refused' if 'refused' in text else 'lost'}")
    return Refused(
        f"the request failed with {type(error).__name__}. "
        "Check the URL, and any proxy or certificate settings in the environment."
    )
