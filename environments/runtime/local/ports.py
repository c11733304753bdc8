import itertools
import random
import socket
from contextlib import suppress


class NoFreePort(Exception):
    """Every port of the range is taken."""


class PortAllocator:
    """Hands out ports in rotation, so that a stale route meets a closed port rather than another pod."""

    def __init__(self, numbers: range) -> None:
        self._count = len(numbers)
        self._rotation = itertools.islice(itertools.cycle(numbers), random.randrange(self._count), None)

    def allocate(self, in_use: set[int], preferred: int | None = None) -> int:
        """Add a free port to `in_use` and return it, trying `preferred` first. Raises NoFreePort."""
        one_round = itertools.islice(self._rotation, self._count)
        for number in itertools.chain([preferred] if preferred else [], one_round):
            with socket.socket() as probe, suppress(OSError):
                # The connections of the pod that had the preferred port may still be closing.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, number == preferred)
                probe.bind(("", number))
                if number not in in_use:
                    in_use.add(number)
                    return number
        raise NoFreePort
