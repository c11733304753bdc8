"""The first process in a pod's namespaces. For the node, it starts programs there and relays connections.

Each request has a Unix connection to itself. Only bytes go back, so the namespaces end with this process.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from threading import Condition, Thread

children, children_changed = {}, Condition()


def run(node, descriptors, argv, is_container):
    """Run a program, and send the node its process id and later its exit code."""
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
    node.sendall(b"%d\n" % (child.returncode if child.returncode >= 0 else 128 - child.returncode))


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
        inward = Thread(target=copy, args=(node, app), daemon=True)
        inward.start()
        copy(app, node)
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
        elif message:
            relay(node, tuple(json.loads(message)))


def accept(listener):
    while True:
        Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()


Thread(target=reap, daemon=True).start()
Thread(target=accept, args=(socket.socket(fileno=int(sys.argv[1])),), daemon=True).start()
sys.stdin.read()  # The node closes it to end the pod.
