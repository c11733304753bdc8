"""A web site for the egress tests, and a probe that tries destinations from inside a pod."""

import json
import shlex
import ssl
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PROBE = ("python3", "-c", Path(__file__).with_name("egress_probe.py").read_text())


class HostEcho(BaseHTTPRequestHandler):
    """Answers each request with "hello" and its Host."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = f"hello {self.headers['Host']}".encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    """Serves on a thread. Given a folder for its certificate, it speaks TLS."""

    def __init__(self, address, tls_folder=None, handler=HostEcho):
        super().__init__(address, handler)
        if tls_folder:
            self.socket = _tls_context(Path(tls_folder)).wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def handle_error(self, *_):
        """Say nothing of a connection that the filter has cut."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def check_outcomes(run, expected):
    """Assert what the probe makes of each destination. `run` returns a shell command's output."""
    assert json.loads(run(shlex.join([*PROBE, *expected]))) == expected


def summarize(refusals):
    return {(each["name"], each["port"], each["reason"]) for each in refusals}


def _tls_context(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=site.test")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(days=1))
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    text = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    (path := folder / "site.pem").write_bytes(text + builder.sign(key, hashes.SHA256()).public_bytes(pem))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context
