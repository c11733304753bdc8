"""The workload of most tests. It uses only the standard library, so it runs in any Python image."""

import base64
import gzip
import hashlib
import json
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

BOOT = os.urandom(6).hex()
COMPRESSED = gzip.compress(b"squeeze me " * 500, mtime=0)
seen = []
unhealthy_until = [0]


class App(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        path, _, query = self.path.partition("?")
        self.query = dict(parse_qsl(query))
        seen.append(self.path)
        getattr(self, f"on_{path[1:]}", self.echo)()

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def body(self):
        if self.headers["Transfer-Encoding"]:
            while size := int(self.rfile.readline(), 16):
                yield self.rfile.read(size)
                self.rfile.readline()
            self.rfile.readline()
        left = int(self.headers["Content-Length"] or 0)
        while left and (part := self.rfile.read(min(left, 2**20))):
            left -= len(part)
            yield part

    def answer(self, body, status=200, headers=()):
        self.send_response(status)
        for header in (*headers, ("Content-Length", len(body))):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def echo(self):
        digest = hashlib.sha256()
        for part in self.body():
            digest.update(part)
        time.sleep(float(self.query.get("sleep", 0)))
        request = {"target": self.path, "headers": dict(self.headers), "sha256": digest.hexdigest()}
        answer = {**request, "boot": BOOT, "env": dict(os.environ), "times": seen.count(self.path)}
        self.answer(json.dumps(answer).encode(), headers=[("Content-Type", "application/json")])

    def on_file(self):
        file = Path(self.query["name"])
        if self.command == "PUT":
            file.write_bytes(b"".join(self.body()))
        self.answer(file.read_bytes()) if file.exists() else self.answer(b"", 404)

    def on_unhealthy(self):
        """Make /health answer 500 for the given number of seconds."""
        unhealthy_until[0] = time.monotonic() + float(self.query["seconds"])
        self.answer(b"")

    def on_health(self):
        self.answer(b"", 500 if time.monotonic() < unhealthy_until[0] else 200)

    def on_exit(self):
        os._exit(1)

    def on_gzip(self):
        cookies = [("Set-Cookie", "a=1; Expires=Wed, 01 Jan 2031 00:00:00 GMT"), ("Set-Cookie", "b=2")]
        self.answer(COMPRESSED, headers=[("Content-Encoding", "gzip"), *cookies])

    def on_range(self):
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.answer(
            bytes(range(256))[first : last + 1], 206, [("Content-Range", f"bytes {first}-{last}/256")]
        )

    def on_events(self):
        self.close_connection = True
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
        for number in range(int(self.query["count"])):
            self.wfile.write(b"data: %d\n\n" % number)
            time.sleep(1)
        self.rfile.read(1)

    def on_flood(self):
        size = int(self.query["mib"])
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (size * 2**20))
        for _ in range(size):
            self.wfile.write(bytes(2**20))

    def on_socket(self):
        """Accept a WebSocket, echo its short frames, and answer pings."""
        self.close_connection = True
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest())
        upgrade = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        self.wfile.write(upgrade + b"Sec-WebSocket-Accept: %b\r\n\r\n" % accept)
        while head := self.rfile.read(6):
            payload = bytes(byte ^ head[2 + i % 4] for i, byte in enumerate(self.rfile.read(head[1] & 127)))
            self.wfile.write(bytes([0x8A if head[0] == 0x89 else head[0], len(payload)]) + payload)
            if head[0] == 0x88:
                return

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    print("Listening as", BOOT, flush=True)
    ThreadingHTTPServer.request_queue_size = int(os.environ.get("BACKLOG", 1024))
    ThreadingHTTPServer.handle_error = lambda *_: None
    ThreadingHTTPServer((os.environ["HOST"], int(os.environ["PORT"])), App).serve_forever()
