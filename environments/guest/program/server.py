"""Accepts Kimo's connections, and dispatches each request to a handler.

A request names its handler in `call`, and its other keys are passed as keyword arguments. So the names of
handlers and of their parameters are part of the protocol, and cannot be changed.
"""

import errno
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from .channel import Channel
from .wire import MAX_DEPTH, CallError

ERROR_CODES = {errno.ENOENT: "not_found", errno.ENOSPC: "full", errno.EDQUOT: "full"}


def listen_on_pod_port() -> tuple[socket.socket, str]:
    """Listen on $HOST and $PORT, and return the socket with the pod's token, read from $FILES."""
    with open(os.path.join(os.environ["FILES"], "token")) as file:
        token = file.read()
    host, port = os.environ["HOST"], int(os.environ["PORT"])
    is_dual_stack = host == "0.0.0.0" and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack or ":" in host else socket.AF_INET
    address = ("" if is_dual_stack else host, port)
    return socket.create_server(address, family=family, dualstack_ipv6=is_dual_stack), token


def serve(listener: socket.socket, token: str, calls: object) -> NoReturn:
    """Handle each connection on a thread of its own, with the methods of `calls`. Never returns."""
    sys.setrecursionlimit(4 * MAX_DEPTH)  # A capture takes two stack frames for each level of folders.
    while True:
        try:
            connection = listener.accept()[0]
            start_thread(_handle_connection, connection, token, calls)
        except (OSError, RuntimeError):  # The workload has used up descriptors or threads, for now.
            time.sleep(0.1)


def start_thread(function: Callable[..., object], *args: object) -> None:
    """Call the function with these arguments on a new daemon thread."""
    threading.Thread(target=function, args=args, daemon=True).start()


@contextmanager
def acquire_or_raise(lock: "threading.Lock | threading.Semaphore", error: CallError) -> Iterator[None]:
    """Hold the lock during the block, or raise `error` at once if it is taken."""
    if not lock.acquire(blocking=False):
        raise error
    try:
        yield
    finally:
        lock.release()


def _handle_connection(connection: socket.socket, token: str, calls: object) -> None:
    """Authenticate the peer, and run the method of `calls` that it names. Errors are sent as replies."""
    with connection, suppress(OSError):
        channel = Channel(connection)
        channel.authenticate(token)
        header, data = channel.receive()
        if data:
            header["data"] = data
        try:
            getattr(calls, header.pop("call"))(channel, **header)
        except CallError as error:
            channel.send({"error": error.code, "message": str(error)})
        except (TimeoutError, ConnectionError):
            pass  # Half of a frame may have been sent, so no error can follow.
        except OSError as error:
            code = ERROR_CODES.get(error.errno or 0, "invalid")
            channel.send({"error": code, "message": f"{error.strerror}."})
        except RecursionError:
            channel.send({"error": "invalid", "message": "The folders are nested too deeply."})
