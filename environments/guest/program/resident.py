"""Started by one exec, with its settings on its input. It leaves a server behind, and returns."""

import errno
import json
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

from . import headroom
from .calls import Calls
from .link import Link
from .wire import Refusal

CODES = {errno.ENOENT: "not_found", errno.ENOSPC: "full", errno.EDQUOT: "full"}


def stay() -> None:
    settings = json.loads(sys.stdin.readline())
    family = socket.AF_INET6 if ":" in settings["host"] else socket.AF_INET
    try:
        listener = socket.create_server((settings["host"], settings["port"]), family=family, backlog=1024)
    except OSError as error:
        sys.exit(0 if error.errno == errno.EADDRINUSE else str(error))  # An earlier exec has done the work.
    _detach()
    headroom.take()
    calls = Calls(whole_pod=settings["whole_pod"])
    while True:
        try:
            connection = listener.accept()[0]
            threading.Thread(target=_serve, args=(connection, settings["token"], calls), daemon=True).start()
        except (OSError, RuntimeError):  # The workload has used up descriptors or threads, for now.
            time.sleep(0.1)


def _detach() -> None:
    """An exec lasts until its process has ended and its streams are closed."""
    if os.fork():
        os._exit(0)
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nothing, stream)
    # It ends with its pod. These are handled, and not ignored, since commands would inherit that.
    for signum in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(signum, lambda *_: None)


def _serve(connection: socket.socket, token: str, calls: Calls) -> None:
    with connection, suppress(OSError):
        link = Link(connection)
        link.admit(token)
        head, data = link.receive()
        try:
            getattr(calls, head.pop("call"))(link, **head, **({"data": data} if data else {}))
        except Refusal as refusal:
            link.send({"error": refusal.code, "message": str(refusal)})
        except TimeoutError:
            pass  # Half of a frame may have been sent.
        except OSError as error:
            link.send({"error": CODES.get(error.errno or 0, "invalid"), "message": f"{error.strerror}."})
        except RecursionError:
            link.send({"error": "invalid", "message": "Its folders are nested too deeply."})
