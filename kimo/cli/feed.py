"""This process's standard input, as that of a run.

A run takes its input whole, as text. Any other (binary, large, or still being written) goes to the workspace
in numbered pieces, which a shell pours into the command. An empty piece ends it.
"""

import os
import select
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from kimo.cli.client import Api, Json
from kimo.cli.errors import Failure, Refusal

INLINE_BYTES = 2**18  # It fits in a body even if every byte is escaped.
PIECE_BYTES = 4 * 2**20
PIECES_AHEAD = 4
GATHER_S = 0.02
POURING = """
unset KIMO_STDIN
pieces=$WORKSPACE/$0 pipe=${TMPDIR:-/tmp}/$0 next=0
mkfifo -m 600 "$pipe" || exit 125
while kill -0 $$; do
    if [ -s "$pieces/$next" ]; then cat "$pieces/$next" && rm "$pieces/$next" || break; next=$((next + 1))
    elif [ -e "$pieces/$next" ] && [ ! -s "$pieces/$next" ]; then rm -r "$pieces"; break
    else sleep 0.05; fi
done >"$pipe" 2>/dev/null &
exec <"$pipe" && rm "$pipe" && exec "$@"
"""


class Feed:
    def __init__(self, api: Api, workplace: str) -> None:
        self.api, self.name = api, f".kimo-stdin-{os.urandom(6).hex()}"
        self.folder = f"{workplace}/files/{self.name}"
        self.has_ended = sys.stdin.isatty()
        self.first = self._read(INLINE_BYTES)
        self.trouble: Failure | None = None
        self._stopping = threading.Event()
        self._sender: threading.Thread | None = None

    @property
    def is_inline(self) -> bool:
        is_text = b"\0" not in self.first and self.first.decode(errors="ignore").encode() == self.first
        return self.has_ended and is_text

    def run_of(self, command: list[str], env: Json) -> Json:
        """The fields of a run that reads it."""
        if self.is_inline:
            return {"command": command, "env": env, "stdin": self.first.decode()}
        # In a variable, so that the run's record stays readable.
        words = ["sh", "-c", 'eval "$KIMO_STDIN"', self.name, *command]
        return {"command": words, "env": env | {"KIMO_STDIN": POURING}}

    def start(self, on_failure: Callable[[], object]) -> None:
        if not self.is_inline:
            self._sender = threading.Thread(target=self._send, args=[on_failure], daemon=True)
            self._sender.start()

    def close(self) -> None:
        self._stopping.set()
        if self._sender:
            self._sender.join()
            with suppress(Failure):
                self.api.call("DELETE", self.folder)

    def _read(self, most: int) -> bytes:
        """What comes in the next moment."""
        data, deadline = bytearray(), time.monotonic() + GATHER_S
        while not self.has_ended and len(data) < most:
            if not select.select([sys.stdin], [], [], max(deadline - time.monotonic(), 0))[0]:
                break
            try:
                piece = os.read(sys.stdin.fileno(), most - len(data))
            except OSError:  # As nohup leaves it: open, but not for reading.
                piece = b""
            data += piece
            self.has_ended = not piece
        return bytes(data)

    def _send(self, on_failure: Callable[[], object]) -> None:
        piece, number = self.first, 0
        try:
            while not self._stopping.is_set():
                if piece or self.has_ended:
                    self._put(number, piece)
                    if not piece:
                        return
                    number += 1
                piece = self._read(PIECE_BYTES)
        except Failure as failure:
            self.trouble = failure
            with suppress(Failure):
                on_failure()

    def _put(self, number: int, piece: bytes) -> None:
        """No faster than the command reads, or a long input would fill its disk."""
        while number and number % PIECES_AHEAD == 0 and self._unread() > PIECES_AHEAD:
            if self._stopping.wait(0.1):
                return
        self.api.patiently(lambda: self.api.upload(f"{self.folder}/{number}", [piece], len(piece), mode=600))

    def _unread(self) -> int:
        with suppress(Refusal):
            return len(self.api.patiently(lambda: self.api.get(self.folder))["results"])
        return 0
