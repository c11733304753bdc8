"""Answers probes for a process that has no port: whether its own main loop still goes round."""

import json
import math
import socket
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

STUCK_AFTER_S = 30

_pulsed_at = -math.inf


def pulse() -> None:
    global _pulsed_at
    _pulsed_at = time.monotonic()


def serve(host: str, port: int, is_excused: Callable[[], bool]) -> ThreadingTCPServer:
    """`is_excused` says that the loop waits for something which a restart would not bring back."""

    class Probe(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            silent_s = time.monotonic() - _pulsed_at
            has_begun = silent_s < math.inf
            is_alive = silent_s < STUCK_AFTER_S or (has_begun and is_excused())
            self.send_response(200 if is_alive else 503)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(
                json.dumps({"alive": is_alive, "silent_s": silent_s if has_begun else None}).encode()
            )

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingTCPServer):  # An HTTPServer would ask DNS for this host's name.
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    server = Server((host, port), Probe)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
