import itertools
import random
import socket
from contextlib import suppress

# Below the range from which the kernel picks ports for outgoing connections.
PORTS = range(20000, 32000)


class Ports:
    """In rotation, so that a route which is out of date meets a closed port rather than another pod."""

    def __init__(self) -> None:
        self._rotation = itertools.islice(itertools.cycle(PORTS), random.randrange(len(PORTS)), None)

    def take(self, given: set[int], wanted: int | None = None) -> int:
        """Add a free port to `given`, and return it."""
        for number in itertools.chain(
            [wanted] if wanted else [], itertools.islice(self._rotation, len(PORTS))
        ):
            with socket.socket() as trial, suppress(OSError):
                # The connections of the pod that had the wanted port may still be closing.
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, number == wanted)
                trial.bind(("", number))
                if number not in given:
                    given.add(number)
                    return number
        raise OSError(f"Every port from {PORTS.start} to {PORTS.stop} is taken.")
