"""Serves the liveness probe of a process that has no port of its own: is its main loop still running?"""

import json
import math
import socket
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

STUCK_AFTER_S = 30

_alive_at = -math.inf


def mark_alive() -> None:
    """Record that the process's main loop is running."""
    global _alive_at
    _alive_at = time.monotonic()


def serve(host: str, port: int, is_blocked_by_outage: Callable[[], bool]) -> ThreadingTCPServer:
    """Start a thread that answers 200 if the main loop has run in the last STUCK_AFTER_S, and else 503.

    A stalled loop also gets 200 while `is_blocked_by_outage` returns True, since a restart would not help.
    """

    class Probe(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            silent_s = time.monotonic() - _alive_at
            has_begun = silent_s < math.inf
            is_alive = silent_s < STUCK_AFTER_S or (has_begun and is_blocked_by_outage())
            self.send_response(200 if is_alive else 503)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            body = {"alive": is_alive, "silent_s": silent_s if has_begun else None}
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingTCPServer):  # An HTTPServer would ask DNS for this host's name.
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    server = Server((host, port), Probe)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
