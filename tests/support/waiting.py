import itertools
import os
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import time_machine
from django.conf import settings
from django.db import connections

ROOT = Path(__file__).parents[2]
# `eventually` waits this many times as long, for a slow machine such as the emulated node.
SLOWNESS = int(os.environ.get("KIMO_TEST_SLOWNESS", "1"))
# Ports are handed out in rotation, because an earlier one may not be bound yet.
_port_counter = itertools.count(random.randrange(990))


def eventually(condition, seconds=30, max_pause_s=0.4):
    """Poll `condition`, and return its first truthy result. Exceptions are ignored until the deadline."""
    began, seconds = time.monotonic(), seconds * SLOWNESS
    while (waited := time.monotonic() - began) < seconds:
        with suppress(Exception):
            if result := condition():
                return result
        # Polling takes CPU from the awaited work, so a slow condition is polled less often.
        took = time.monotonic() - began - waited
        time.sleep(min(0.05 + waited / 6 + 1.5 * took, max_pause_s))
    result = condition()
    assert result, f"Still {result!r} after {seconds} s"
    return result


def throughout(condition, seconds):
    """Assert that `condition` stays true for that many seconds."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.1)


def later(seconds):
    """Return a context manager in which this process's clock runs `seconds` ahead."""
    return time_machine.travel(time.time() + seconds)


def run_concurrently(*calls):
    """Start the calls together, each on a thread, and return their results or exceptions."""
    barrier = threading.Barrier(len(calls))

    def run(call):
        barrier.wait()
        try:
            return call()
        except Exception as error:
            return error
        finally:
            if settings.configured:  # A thread that ends would keep its connection from the pool for good.
                connections.close_all()

    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(run, calls))


def process_number():
    return int(os.environ.get("PYTEST_XDIST_WORKER", "gw9")[2:]) % 10


def free_port(consecutive=1):
    """Return the first of `consecutive` free ports.

    Each test process has its own range, below those of the kernel and the local node.
    """
    first = 10000 + 1000 * process_number()
    while True:
        number, *_ = itertools.islice(_port_counter, consecutive)
        port = first + number % 990
        with suppress(OSError), ExitStack() as trials:
            for offset in range(consecutive):
                trials.enter_context(socket.socket()).bind(("127.0.0.1", port + offset))
            return port
