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

ROOT = Path(__file__).parents[2]
# In rotation, because a port that was handed out may not be bound yet.
_port_turns = itertools.count(random.randrange(990))


def eventually(condition, seconds=30, longest_pause_s=0.4):
    """The first truthy result. Until the deadline, an exception counts as not yet."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < seconds:
        with suppress(Exception):
            if result := condition():
                return result
        # Asking takes the CPU from what is being waited for, and more so the longer it takes.
        took = time.monotonic() - began - waited
        time.sleep(min(0.05 + waited / 6 + 1.5 * took, longest_pause_s))
    result = condition()
    assert result, f"Still {result!r} after {seconds} s"
    return result


def throughout(condition, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.1)


def later(seconds):
    """Within this, the clock of this process is so far ahead, and runs on."""
    return time_machine.travel(time.time() + seconds)


def at_once(*calls):
    """Run each on its own thread, from one barrier. An exception is returned as a result."""
    barrier = threading.Barrier(len(calls))

    def run(call):
        barrier.wait()
        try:
            return call()
        except Exception as error:
            return error

    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(run, calls))


def process_number():
    return int(os.environ.get("PYTEST_XDIST_WORKER", "gw9")[2:]) % 10


def free_port(run_of=1):
    """Below the ranges of the kernel and the local node, and apart for each test process."""
    first = 10000 + 1000 * process_number()
    while True:
        turn, *_ = itertools.islice(_port_turns, run_of)
        port = first + turn % 990
        with suppress(OSError), ExitStack() as trials:
            for offset in range(run_of):
                trials.enter_context(socket.socket()).bind(("127.0.0.1", port + offset))
            return port
