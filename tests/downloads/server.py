"""A file host on loopback that misbehaves on request."""

import contextlib
import random
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MIB = 1 << 20
QUOTA = (
    b"<!DOCTYPE html><html><head><title>Google Drive - Quota exceeded</title></head><body>"
    b"Too many users have viewed or downloaded this file recently.</body></html>"
)


def content(size, seed=0):
    return random.Random(seed).randbytes(size)


class Host(ThreadingHTTPServer):
    """Serves `data`, repeated up to `size`, at every path.

    `script` holds the faults of the next requests, one dict each; `always` applies to all.
    """

    request_queue_size = 64

    def __init__(self, data, size=None, etag='"one"', **always):
        super().__init__(("127.0.0.1", 0), Handler)
        self.data, self.size, self.etag, self.always = data, size, etag, always
        self.script, self.starts, self.requests = [], [], []
        self.base = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.base}/data.bin"
        self.sent = 0
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.released.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        host = self.server
        fault = host.always | (host.script.pop(0) if host.script else {})
        host.requests.append((self.path, self.headers))
        headers = {"Content-Type": "application/octet-stream", **fault.get("headers", {})}
        if "status" in fault:
            body = fault.get("body", b"")
            headers |= {"Content-Type": "text/html", "Content-Length": len(body)}
            self.head(fault["status"], headers)
            self.wfile.write(body)
            return
        size = host.size or len(host.data)
        status, start, stop = 200, 0, size
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        current = self.headers.get("If-Range", host.etag) == host.etag or fault.get("no_if_range")
        if fault.get("only_closed") and asked and not asked[2]:
            asked = None
        if fault.get("only_plain") and "If-Range" in self.headers:
            asked = None
        if asked and current and not fault.get("no_ranges"):
            if int(asked[1]) >= size:
                return self.head(416, {"Content-Range": f"bytes */{size}", "Content-Length": 0})
            start = max(0, int(asked[1]) - fault.get("early", 0))
            stop = min(size, int(asked[2] or size) + 1, start + fault.get("most", size))
            if not fault.get("slice_as_200"):
                status = 206
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{fault.get('total', size)}"
        host.starts.append(start)
        if host.etag:
            headers["ETag"] = host.etag
        framing = fault.get("framing", "length")
        headers |= {
            "length": {"Content-Length": stop - start},
            "chunked": {"Transfer-Encoding": "chunked"},
            "close": {"Connection": "close"},
        }[framing]
        self.head(status, headers)
        end = min(stop, start + fault.get("cut", size))
        self.body(start, end, fault.get("rate"), framing == "chunked")
        if end < stop:
            if fault.get("hang"):
                host.released.wait()
            self.close_connection = True
        elif framing == "chunked":
            self.wfile.write(b"0\r\n\r\n")

    def body(self, start, stop, rate, chunked):
        data, position, began = memoryview(self.server.data), start, time.monotonic()
        while position < stop:
            piece = data[position % len(data) :][: min(stop - position, MIB // (16 if rate else 1))]
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece) if chunked else piece)
            position += len(piece)
            self.server.sent += len(piece)
            if rate:
                time.sleep(max(0, began + (position - start) / rate - time.monotonic()))
