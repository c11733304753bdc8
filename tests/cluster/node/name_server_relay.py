"""Listens at a name server's address inside a pod's network, and relays the bytes to the node's socket.

The arguments are a process of the pod, the address, and the socket's path. It ends when its input closes.
"""

import ctypes
import json
import os
import socket
import sys
from contextlib import suppress
from threading import Thread

pid, ip, path = sys.argv[1:]


def to_node(port, protocol):
    node = socket.socket(socket.AF_UNIX)
    node.connect(path)
    node.sendall(json.dumps([ip, port, protocol]).encode() + b"\n")
    return node


def copy(source, target):
    with suppress(OSError):
        while data := source.recv(2**18):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def relay(app, port):
    with app, suppress(OSError), to_node(port, "TCP") as node:
        outward = start(copy, app, node)
        copy(node, app)
        outward.join()


def answer(server, query, sender):
    with suppress(OSError), to_node(53, "UDP") as node:
        node.sendall(query)
        node.shutdown(socket.SHUT_WR)
        # A network would drop a forbidden query. This is a server's failure, so that no test has to wait.
        server.sendto(node.recv(2**16) or query[:2] + b"\x81\x82" + query[4:], sender)


def accept(listener, port):
    while True:
        start(relay, listener.accept()[0], port)


def receive(server):
    while True:
        start(answer, server, *server.recvfrom(2**16))


def start(function, *arguments):
    (thread := Thread(target=function, args=arguments, daemon=True)).start()
    return thread


# In the pod's user namespace this process has every capability, and so may listen on these ports.
for namespace in [os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY) for name in ("user", "net")]:
    assert ctypes.CDLL(None).setns(namespace, 0) == 0
for number in (53, 80, 443):
    start(accept, socket.create_server((ip, number)), number)
(datagrams := socket.socket(type=socket.SOCK_DGRAM)).bind((ip, 53))
start(receive, datagrams)
print(flush=True)
sys.stdin.read()
