"""Servers for the egress tests: HTTP, TLS and UDP echo on each address, DNS, and package indexes."""

import socket
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.egress import Site
from tests.support.package_index import Handler, PackageIndex

PORT, INDEX_PORT = 8080, 3141
NAME_SERVER, INDEX = "10.9.0.53", "10.9.0.80"
NAMES = {b"site": "203.0.113.10", b"other": "198.51.100.10", b"mirror": INDEX, b"npm": INDEX}
NAMES |= {b"intranet": "192.168.7.7", b"linklocal": "169.254.7.7", b"machine": "203.0.113.2"}
QUERY_LOG = "queries"


class Server(ThreadingHTTPServer):
    address_family = socket.AF_INET6


def answer_datagrams(address, reply):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(address)
        while True:
            data, sender = server.recvfrom(512)
            server.sendto(reply(data), sender)


def resolve(query):
    """Return the DNS response to an IPv4 query, chosen by the first label of the name, and log that."""
    with Path(folder, QUERY_LOG).open("ab") as log:
        log.write(query[13 : 13 + query[12]] + b"\n")
    end = query.index(b"\0", 12) + 5
    address = query[end - 3] == 1 and NAMES.get(query[13 : 13 + query[12]])
    record = b"\xc0\x0c\0\1\0\1\0\0\0\1\0\4" + socket.inet_aton(address) if address else b""
    return query[:2] + b"\x81\x80\0\1\0" + bytes([bool(address)]) + bytes(4) + query[12:end] + record


if __name__ == "__main__":
    folder, *addresses = sys.argv[1:]
    for address in addresses:
        threading.Thread(target=answer_datagrams, args=[(address, PORT), bytes], daemon=True).start()
    if NAME_SERVER in addresses:
        threading.Thread(target=answer_datagrams, args=[(NAME_SERVER, 53), resolve], daemon=True).start()
        PackageIndex(folder, (INDEX, INDEX_PORT))
        Site((INDEX, 80), handler=partial(Handler, directory=folder))
    for address in set(addresses) - {INDEX, NAME_SERVER}:
        Site((address, 80)), Site((address, 443), folder)
    server = Server(("::", PORT), SimpleHTTPRequestHandler)
    print("ready", flush=True)
    server.serve_forever()
