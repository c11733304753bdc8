"""Started by one exec, with its settings on its input. It leaves a server behind, and returns."""

import errno
import json
import os
import signal
import socket
import sys

from . import headroom, server
from .calls import Calls


def stay() -> None:
    settings = json.loads(sys.stdin.readline())
    family = socket.AF_INET6 if ":" in settings["host"] else socket.AF_INET
    try:
        listener = socket.create_server((settings["host"], settings["port"]), family=family, backlog=1024)
    except OSError as error:
        sys.exit(0 if error.errno == errno.EADDRINUSE else str(error))  # An earlier exec has done the work.
    _detach()
    headroom.take()
    server.serve(listener, settings["token"], Calls(whole_pod=settings["whole_pod"]))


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
