"""Runs in a pod, tries each destination in its arguments, and prints the outcomes as JSON.

get:NAME[:HOST...]   connects to NAME, and asks on that connection for each HOST, or else for NAME
tls:NAME[:SERVER]    the same over TLS, with that server name
dns:NAME             looks the name up
tcp:ADDRESS:PORT     connects, and asks for the address
"""

import http.client
import json
import socket
import ssl
import sys


def attempt(kind, name, *others):
    if kind == "dns":
        return socket.gethostbyname(name)
    connection = http.client.HTTPConnection(name, int(others[0]) if kind == "tcp" else 80, timeout=20)
    if kind == "tls":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        plain = socket.create_connection((name, 443), 20)
        connection.sock = context.wrap_socket(plain, server_hostname=[name, *others][-1])
    for host in (kind == "get" and others) or [name]:
        connection.request("GET", "/", headers={"Host": host})
        response = connection.getresponse()
        text = response.read().decode()
    return text if response.status == 200 else response.status


def outcome(argument):
    try:
        return attempt(*argument.split(":"))
    except socket.gaierror:
        return "unknown"
    except OSError:
        return "cut"


if __name__ == "__main__":
    print(json.dumps({argument: outcome(argument) for argument in sys.argv[1:]}))
