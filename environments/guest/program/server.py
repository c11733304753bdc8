"""Takes Kimo's connections, and passes each request to a method of the same name."""

import errno
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from .link import Link
from .wire import MAX_DEPTH, Refusal

CODES = {errno.ENOENT: "not_found", errno.ENOSPC: "full", errno.EDQUOT: "full"}


def listen_as_pod() -> tuple[socket.socket, str]:
    """For a program that is a container's own command: return its listening socket and its token."""
    with open(os.path.join(os.environ["FILES"], "token")) as file:
        token = file.read()
    host, port = os.environ["HOST"], int(os.environ["PORT"])
    is_dual = host == "0.0.0.0" and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET
    return socket.create_server(("" if is_dual else host, port), family=family, dualstack_ipv6=is_dual), token


def serve(listener: socket.socket, token: str, calls: object) -> NoReturn:
    """Answer each connection on a thread of its own, for ever."""
    sys.setrecursionlimit(4 * MAX_DEPTH)  # A capture takes two calls for each level of folders.
    while True:
        try:
            connection = listener.accept()[0]
            threading.Thread(target=_answer, args=(connection, token, calls), daemon=True).start()
        except (OSError, RuntimeError):  # The workload has used up descriptors or threads, for now.
            time.sleep(0.1)


def _answer(connection: socket.socket, token: str, calls: object) -> None:
    with connection, suppress(OSError):
        link = Link(connection)
        link.admit(token)
        head, data = link.receive()
        try:
            getattr(calls, head.pop("call"))(link, **head, **({"data": data} if data else {}))
        except Refusal as refusal:
            link.send({"error": refusal.code, "message": str(refusal)})
        except (TimeoutError, ConnectionError):
            pass  # Half of a frame may have been sent.
        except OSError as error:
            link.send({"error": CODES.get(error.errno or 0, "invalid"), "message": f"{error.strerror}."})
        except RecursionError:
            link.send({"error": "invalid", "message": "Its folders are nested too deeply."})
