import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import time
from typing import NamedTuple

import standardwebhooks


class Received(NamedTuple):
    headers: dict
    body: bytes
    at: float

    @property
    def event(self):
        return json.loads(self.body)

    def verify(self, secret):
        return standardwebhooks.Webhook(secret).verify(self.body, self.headers)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        receiver = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        receiver.requests.append(Received(dict(self.headers), body, time()))
        if receiver.closing.wait(receiver.delay_s):
            return
        if receiver.raw:
            self.close_connection = True
            receiver.raw(self.wfile)
            return
        self.send_response(receiver.status)
        for header in {**receiver.headers, "Content-Length": len(receiver.answer)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(receiver.answer)

    def log_message(self, *_):
        pass


class Receiver(ThreadingHTTPServer):
    """Records webhook requests on loopback. `raw` is a function that writes the response itself."""

    request_queue_size = 128

    def __init__(self, host="127.0.0.1", status=200, answer=b"thanks", headers=None, delay_s=0, raw=None):
        super().__init__((host, 0), Handler)
        self.status, self.answer, self.headers, self.delay_s, self.raw = (
            status,
            answer,
            headers or {},
            delay_s,
            raw,
        )
        self.url, self.requests, self.closing = (
            f"http://{host}:{self.server_port}/hook",
            [],
            threading.Event(),
        )
        self.connections = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def verify_request(self, *_):
        self.connections += 1
        return True

    def handle_error(self, *_):
        pass

    def types(self, subject=None):
        events = (request.event for request in self.requests)
        return [event["type"] for event in events if subject in (None, event["data"]["id"])]
