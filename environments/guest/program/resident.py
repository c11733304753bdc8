"""The guest's entry point in a workload's pod. Kimo also calls it by name in bundles of earlier releases."""

import errno
import json
import os
import signal
import socket
import sys

from . import accounts, memory_guard, process_limit, server, sudo
from .calls import GuestCalls


def stay() -> None:
    """Read the address and token as a JSON line from stdin, and serve Kimo's calls as a daemon.

    The foreground process exits with 0 once the port is open, or if an earlier guest has the port.
    """
    settings = json.loads(sys.stdin.readline())
    family = socket.AF_INET6 if ":" in settings["host"] else socket.AF_INET
    try:
        listener = socket.create_server((settings["host"], settings["port"]), family=family, backlog=1024)
    except OSError as error:
        sys.exit(0 if error.errno == errno.EADDRINUSE else str(error))  # In use: a guest already runs.
    accounts.claim_workspace()
    sudo.install_if_wanted()
    _daemonize()
    process_limit.raise_soft_limit()
    memory_guard.start_if_needed()
    calls = GuestCalls(
        whole_pod=settings["whole_pod"], trusts_workspace=settings.get("trusts_workspace", True)
    )
    server.serve(listener, settings["token"], calls)


def _daemonize() -> None:
    """Fork, exit in the parent and detach the standard streams, so that Kimo's exec returns."""
    if os.fork():
        os._exit(0)
    devnull = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(devnull, stream)
    # The guest ends only with its pod. Commands would inherit SIG_IGN, so an empty handler is used.
    for signum in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(signum, lambda *_: None)
