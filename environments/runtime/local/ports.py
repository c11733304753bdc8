import itertools
import random
import socket
from contextlib import suppress


class NoFreePort(Exception):
    """Every port of the range is taken."""


class Ports:
    """In rotation, so that a route which is out of date meets a closed port rather than another pod."""

    def __init__(self, numbers: range) -> None:
        self._count = len(numbers)
        self._rotation = itertools.islice(itertools.cycle(numbers), random.randrange(self._count), None)

    def take(self, given: set[int], wanted: int | None = None) -> int:
        """Add a free port to `given`, and return it."""
        for number in itertools.chain(
            [wanted] if wanted else [], itertools.islice(self._rotation, self._count)
        ):
            with socket.socket() as trial, suppress(OSError):
                # The connections of the pod that had the wanted port may still be closing.
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, number == wanted)
                trial.bind(("", number))
                if number not in given:
                    given.add(number)
                    return number
        raise NoFreePort
