"""The node's cache of images: a record for each, and unpacked layers that the images share."""

import asyncio
import hashlib
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from environments.runtime.local.disks import remove_tree
from environments.runtime.local.engine import Bind
from environments.runtime.spec import ImageSource, registry_of

FORMAT = 3
PROGRESS_INTERVAL_S = 0.5


class ImageConfig(Struct, frozen=True, rename="pascal"):
    """How an image asks to be run, as the OCI image specification names it."""

    env: list[str] | None = None
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None
    working_dir: str | None = None
    user: str | None = None
    volumes: dict[str, object] | None = None
    stop_signal: str | None = None


class UnpackedImage(Struct, frozen=True):
    layers: list[str]
    """The layers' folders, the lowest first."""
    config: ImageConfig
    passwd: str = ""
    group: str = ""
    binds: list[Bind] = []
    """Only the built-in image has any."""
    source_key: str = ""
    """A hash of the login that pulled it, or of the build that made it. Empty for a public image."""

    @property
    def env(self) -> dict[str, str]:
        return {name: value for name, _, value in (pair.partition("=") for pair in self.config.env or ())}

    @property
    def command(self) -> tuple[str, ...]:
        return (*(self.config.entrypoint or ()), *(self.config.cmd or ()))


ProgressCallback = Callable[[str], None]


class ImagePull(NamedTuple):
    name: str
    source: ImageSource
    layers: Path
    """The folder of all unpacked layers."""
    reusable: set[str]
    """The cached layers that need no download: those of public images, and of this same source."""
    scratch: Path
    report: ProgressCallback


class ImageCache:
    """Every method runs on the node's event loop, so that a pull and a collection never interleave."""

    def __init__(
        self, parent: Path, ids_name: str, pull: Callable[[ImagePull], Awaitable[UnpackedImage]]
    ) -> None:
        """Open the cache for the id map named `ids_name`, and remove the caches of other formats or maps."""
        folder, self._pull = parent / f"v{FORMAT}-{ids_name}", pull
        self._records, self._layers, self._scratch = folder / "records", folder / "layers", folder / "scratch"
        for stale in [self._scratch, *set(parent.glob("*")) - {folder}]:
            remove_tree(stale)
        for each in (self._records, self._layers, self._scratch):
            each.mkdir(parents=True, exist_ok=True)
        self._pulls: dict[Path, asyncio.Task[None]] = {}
        self._progress: dict[Path, str] = {}
        self._use_counts = Counter[Path]()

    @asynccontextmanager
    async def use(
        self, name: str, source: ImageSource, report: ProgressCallback
    ) -> AsyncIterator[UnpackedImage]:
        """Yield the image, after pulling it if need be. It is not collected until the block ends."""
        # The login is part of the key, so a private image is found only by someone who could pull it.
        record = self._records / _cache_key(name, source)
        self._use_counts[record] += 1
        try:
            if not record.exists():
                await self._await_pull(record, name, source, report)
            os.utime(record)
            image = self._read(record)
            yield replace(image, layers=[str(self._layers / each) for each in image.layers])
        finally:
            self._use_counts -= Counter([record])
            if record not in self._use_counts and record in self._pulls:
                self._pulls.pop(record).cancel()

    async def collect(self, unused_s: float) -> None:
        """Remove the images that no pod has used for that long, and the layers that no image has."""
        if self._pulls:  # A pull counts on layers that no record names yet.
            return
        for record in list(self._records.iterdir()):
            if record in self._use_counts:
                os.utime(record)
            elif time.time() - record.stat().st_mtime > unused_s:
                record.unlink()
        needed = {layer for record in self._records.iterdir() for layer in self._read(record).layers}
        unneeded = [layer for layer in self._layers.iterdir() if layer.name not in needed]
        for folder in [each.rename(self._scratch / f"{each.name}-{time.time_ns()}") for each in unneeded]:
            await asyncio.to_thread(remove_tree, folder)

    async def _await_pull(
        self, record: Path, name: str, source: ImageSource, report: ProgressCallback
    ) -> None:
        """Start the image's pull or join the one under way, and report its progress until it ends."""
        if record not in self._pulls or self._pulls[record].done():
            self._pulls[record] = asyncio.create_task(self._pull_and_record(record, name, source))
        pull = self._pulls[record]
        while not pull.done():
            report(self._progress.get(record, f"Pulling {name}"))
            await asyncio.wait([pull], timeout=PROGRESS_INTERVAL_S)
        if self._pulls.get(record) is pull:
            del self._pulls[record]
        pull.result()

    async def _pull_and_record(self, record: Path, name: str, source: ImageSource) -> None:
        """Pull the image, reusing only cached layers that its source may read, and write its record."""
        scratch = Path(mkdtemp(dir=self._scratch))
        try:
            key = _cache_key(registry_of(name), source) if source.login or source.layout else ""
            cached = map(self._read, self._records.iterdir())
            reusable = {layer for each in cached if each.source_key in ("", key) for layer in each.layers}
            report = partial(self._progress.__setitem__, record)
            image = await self._pull(ImagePull(name, source, self._layers, reusable, scratch, report))
            with (scratch / "record").open("wb", buffering=0) as draft:
                draft.write(msgspec.json.encode(replace(image, source_key=key)))
                await asyncio.to_thread(os.fsync, draft)
            (scratch / "record").rename(record)
        finally:
            self._progress.pop(record, None)
            await asyncio.to_thread(remove_tree, scratch)

    def _read(self, record: Path) -> UnpackedImage:
        return msgspec.convert(msgspec.json.decode(record.read_bytes()), UnpackedImage)


def _cache_key(name: str, source: ImageSource) -> str:
    return hashlib.sha256(msgspec.json.encode([name, source])).hexdigest()
