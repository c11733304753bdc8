"""What all pods share under the container engine: the node's namespaces, its images and its addresses."""

import asyncio
import itertools
import os
import random
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from ipaddress import ip_network
from pathlib import Path
from typing import NamedTuple

from environments.runtime.local.containers import (
    builtin,
    ids,
    indexes,
    init,
    mounts,
    routing,
    syscalls,
    zombies,
)
from environments.runtime.local.containers.allocations import FallocateLimiter
from environments.runtime.local.containers.images import ImageCache, ProgressCallback, UnpackedImage
from environments.runtime.local.containers.pulling import Puller
from environments.runtime.local.engine import CannotPull
from environments.runtime.spec import BUILTIN_IMAGE, PodSpec
from kimo.core.storage.disk import Disk

# Each pod's ports are relayed from a loopback address of its own.
POD_NETWORK = ip_network("127.64.0.0/10")
DNS_CACHE_S = 60


class Programs(NamedTuple):
    crun: str
    pasta: str
    skopeo: str
    tools: Path
    """The conda prefix of the built-in image's Python, Node.js and git."""
    fetch_buildah: Callable[[], Path]
    """Returns buildah's conda prefix, after fetching it the first time."""


class SharedResources:
    def __init__(
        self, programs: Programs, state: Path, private: Collection[Path], disk: Disk, architecture: str
    ):
        """Move this process, which must have no threads, into namespaces of its own. Raises OSError.

        `state` is the node's folder, and `private` lists the host's paths that no pod may see.
        """
        self.programs, self.disk = programs, disk
        self.ids = ids.become_root_of_namespace()
        mounts.enter_namespace()
        syscalls.become_subreaper()
        os.umask(0o022)  # Containers' users must be able to enter the folders that are made for them.
        self.crun_state, self.init = mounts.STAGING / "crun", init.stage()
        self.crun_state.mkdir(0o711)
        self._builtin = builtin.create_image(programs.tools, private, self.ids)
        puller = Puller(programs.skopeo, architecture, self.ids, disk)
        self.images = ImageCache(state / "images", self.ids.name, puller)
        self._addresses = itertools.count(random.randrange(POD_NETWORK.num_addresses))
        self._resolved_at = 0.0
        # This comes last, since from here on every fallocate call blocks until `start` has run.
        self.fallocate_limiter = FallocateLimiter(disk)

    def start(self) -> None:
        """Start the background tasks, which answer fallocate, reap zombies and find the package indexes."""
        self.fallocate_limiter.start()
        self._reaper = asyncio.create_task(zombies.reap_forever())
        self._indexes = asyncio.create_task(asyncio.to_thread(indexes.discover))
        self._endpoints = self._refresh = asyncio.create_task(self._resolve_indexes())

    @asynccontextmanager
    async def use_image(
        self, name: str, spec: PodSpec, report: ProgressCallback
    ) -> AsyncIterator[UnpackedImage]:
        """Yield one of the pod's images, after pulling it if need be. Raises `CannotPull`."""
        if name == BUILTIN_IMAGE and spec.is_builder:
            report("Fetching buildah")
            try:
                prefix = await asyncio.to_thread(self.programs.fetch_buildah)
            except OSError as error:
                raise CannotPull(str(error)) from None
            yield builtin.with_buildah(self._builtin, prefix)
        elif name == BUILTIN_IMAGE:
            yield self._builtin
        elif source := spec.image_sources.get(name):
            async with self.images.use(name, source, report) as image:
                yield image
        else:
            raise CannotPull(f"{name} is not an image in a registry of KIMO_SOURCE_REGISTRIES")

    def next_address(self) -> str:
        """Return a new pod's loopback address. They rotate, so that a stale route leads to no other pod."""
        return str(POD_NETWORK[next(self._addresses) % (POD_NETWORK.num_addresses - 1)])

    async def endpoints_for(self, spec: PodSpec) -> tuple[indexes.PackageIndexes, list[routing.Endpoint]]:
        """Return the host's package indexes, and the servers that the pod may reach at any address.

        The indexes' addresses are cached, and refreshed in the background so that no start waits for DNS.
        """
        if self._refresh.done():
            self._endpoints = self._refresh
            if time.monotonic() - self._resolved_at > DNS_CACHE_S:
                self._refresh = asyncio.create_task(self._resolve_indexes())
        extra = await asyncio.to_thread(routing.resolve, spec.extra_hosts) if spec.extra_hosts else []
        return await asyncio.shield(self._indexes), [*await asyncio.shield(self._endpoints), *extra]

    async def _resolve_indexes(self) -> list[routing.Endpoint]:
        self._resolved_at = time.monotonic()
        return await asyncio.to_thread(routing.resolve, (await self._indexes).endpoints)
