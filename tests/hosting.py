"""A plain file host on loopback that serves ranges and counts what it sends."""

import contextlib
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        host = self.server
        with host.lock:
            host.requests += 1
            host.active += 1
            host.most_active = max(host.most_active, host.active)
            failing, host.failures = host.failures > 0, host.failures - 1
        time.sleep(host.delay)
        with host.lock:
            host.active -= 1
        path = host.root / self.path.partition("?")[0].lstrip("/")
        if failing or not path.is_file():
            return self.send_error(503 if failing else 404)
        status = path.stat()
        asked = host.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start = int(asked[1]) if asked else 0
        stop = min(status.st_size, int(asked[2]) + 1) if asked and asked[2] else status.st_size
        if asked and host.sloppy:
            start, stop = max(0, start - 7), min(stop, start + 5000)
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{status.st_size}")
        if host.etags:
            self.send_header("ETag", f'"{status.st_mtime_ns}"')
        self.send_header("Content-Length", str(stop - start))
        self.end_headers()
        with host.lock:
            host.sent += stop - start
        with path.open("rb") as file, contextlib.suppress(OSError):
            self.connection.sendfile(file, start, stop - start)


class Host(ThreadingHTTPServer):
    request_queue_size = 64
    requests = sent = active = most_active = failures = delay = 0
    ranges = etags = True
    sloppy = False

    def handle_error(self, request, client_address):
        pass  # clients hang up


@contextlib.contextmanager
def hosting(root):
    with Host(("127.0.0.1", 0), Handler) as host:
        host.root, host.lock = Path(root), threading.Lock()
        host.url = f"http://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield host
        finally:
            host.shutdown()
