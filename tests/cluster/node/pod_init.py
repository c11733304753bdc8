"""The first process in a pod's namespaces. For the node, it starts programs there and relays connections.

Each request has a Unix connection to itself. Only bytes go back, so the namespaces end with this process.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from threading import Condition, Thread

children, children_changed = {}, Condition()


def run(node, descriptors, argv, is_container):
    """Run a program, and send the node its process id and later its exit code and time."""
    stdin, stdout, stderr = descriptors
    with children_changed:
        try:
            child = subprocess.Popen(argv, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        children[child.pid] = child, is_container
        children_changed.notify_all()
    node.sendall(b"%d\n" % child.pid)
    with children_changed:
        children_changed.wait_for(lambda: child.returncode is not None)
    code = child.returncode if child.returncode >= 0 else 128 - child.returncode
    node.sendall(b"%d %f\n" % (code, time.time()))


def reap():
    """Reap children forever, including orphans, as the pause container does."""
    while True:
        try:
            pid = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT).si_pid
        except ChildProcessError:
            with children_changed:
                children_changed.wait_for(lambda: children)
            continue
        with children_changed, suppress(ChildProcessError):
            child, is_container = children.pop(pid, (None, False))
            if is_container:
                # Kill the container's remaining processes. Its id cannot be reused until it is reaped.
                os.killpg(pid, signal.SIGKILL)
            child.wait() if child else os.waitpid(pid, 0)
            children_changed.notify_all()


def relay(node, address):
    with socket.socket() as app:
        app.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        app.connect(address)
        node.sendall(b"connected\n")
        join(node, app)


def relay_out(node, request):
    """Listen at another pod's address, and relay each connection to a Unix socket of the node."""
    path = f"/proc/self/fd/{os.open(request['folder'], os.O_RDONLY)}/{request['socket']}"

    def forward(app):
        with app, socket.socket(socket.AF_UNIX) as way_out, suppress(OSError):
            way_out.connect(path)
            way_out.sendall(json.dumps(request["listen"]).encode() + b"\n")
            join(app, way_out)

    listener = socket.create_server(tuple(request["listen"]))
    node.sendall(b"listening\n")
    accept(listener, forward)


def join(caller, callee):
    inward = Thread(target=copy, args=(caller, callee), daemon=True)
    inward.start()
    copy(callee, caller)
    inward.join()


def copy(source, target):
    with suppress(OSError):
        while data := source.recv(2**18):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def serve(node):
    with node, suppress(OSError):
        message, descriptors, *_ = socket.recv_fds(node, 2**16, 3)
        while not message.endswith(b"\n") and (more := node.recv(2**16)):
            message += more
        if descriptors:
            run(node, descriptors, *json.loads(message))
        elif message.startswith(b"{"):
            relay_out(node, json.loads(message))
        elif message:
            relay(node, tuple(json.loads(message)))


def accept(listener, handle=serve):
    while True:
        Thread(target=handle, args=(listener.accept()[0],), daemon=True).start()


Thread(target=reap, daemon=True).start()
Thread(target=accept, args=(socket.socket(fileno=int(sys.argv[1])),), daemon=True).start()
sys.stdin.read()  # The node closes it to end the pod.
