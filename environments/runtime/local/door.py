"""Whether the node takes new pods."""

import asyncio
from pathlib import Path


class Door:
    def __init__(self, marker: Path) -> None:
        self._marker = marker
        self.opened = asyncio.Event()
        if not marker.exists():
            self.opened.set()

    def set(self, *, closed: bool, lasting: bool) -> None:
        """What is `lasting` still holds after the node has started again."""
        self._marker.touch() if closed and lasting else self._marker.unlink(missing_ok=True)
        self.opened.clear() if closed else self.opened.set()
