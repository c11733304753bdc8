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

from environments.runtime.local.containers import builtin, ids, indexes, init, mounts, routing, zombies
from environments.runtime.local.containers.allocations import Allocations
from environments.runtime.local.containers.images import Image, ImageCache, Report
from environments.runtime.local.containers.pulling import Puller
from environments.runtime.local.containers.sandbox import ContainerSandbox
from environments.runtime.local.disks import discard
from environments.runtime.local.engine import CannotPull, CannotStart
from environments.runtime.spec import BUILTIN_IMAGE, USER_ID, Limits, Owner, PodRef, PodSpec
from environments.runtime.workloads import Isolation
from kimo.core.storage.disk import Disk

# Each pod's ports are relayed from a loopback address of its own.
POD_NETWORK = ip_network("127.64.0.0/10")
RESOLVED_FOR_S = 60
TRIAL = PodSpec(
    ref=PodRef(Owner("node", "trial", "")),
    image=BUILTIN_IMAGE,
    command=("sh", "-c", ":"),
    limits=Limits(0.1, 64, 64),
    user=USER_ID,
    egress=("0.0.0.0/32",),  # This takes pasta, and opens nothing.
)


class Programs(NamedTuple):
    crun: str
    pasta: str
    skopeo: str
    tools: Path
    """The conda prefix of the built-in image's Python, Node.js and git."""
    fetch_buildah: Callable[[], Path]
    """Returns buildah's conda prefix, after fetching it the first time."""


class ContainerEngine:
    isolation = Isolation()

    def __init__(
        self, programs: Programs, state: Path, private: Collection[Path], disk: Disk, architecture: str
    ):
        """Move this process, which must have no threads, into namespaces of its own. Raises OSError."""
        self.programs, self._state, self.disk = programs, state, disk
        self.ids = ids.become_root_of_namespace()
        mounts.enter_namespace()
        zombies.adopt()
        os.umask(0o022)  # Containers' users must be able to enter what is made for them.
        self.crun_state, self.init = mounts.STAGING / "crun", init.stage()
        self.crun_state.mkdir(0o711)
        self._builtin = builtin.create(programs.tools, private, self.ids)
        puller = Puller(programs.skopeo, architecture, self.ids, disk)
        self._images = ImageCache(state / "images", self.ids.name, puller)
        self._addresses = itertools.count(random.randrange(POD_NETWORK.num_addresses))
        self._resolved_at = 0.0
        self.allocations = Allocations(disk)  # Last, since from here on `start` must answer its calls.

    async def start(self) -> None:
        """Run a container, to learn what works on this machine. Raises OSError if containers do not."""
        self.allocations.start()
        self._reaper = asyncio.create_task(zombies.reap_continually())
        self._indexes = asyncio.create_task(asyncio.to_thread(indexes.discover))
        self._endpoints = self._refresh = asyncio.create_task(self._resolve_indexes())
        discard(folder := self._state / "trial")
        async with self.sandbox(TRIAL, folder, folder) as sandbox:
            await sandbox.pull(lambda _: None)
            await sandbox.open([], "", {})
            with Path(os.devnull).open("w") as output:
                async with sandbox.run(TRIAL.main, [], output.fileno()) as container:
                    if code := await container.wait():
                        raise CannotStart(f"a trial container exited with code {code}")
        users = "" if self.ids.has_many_users else ids.GET_SUBORDINATE_IDS
        self.isolation = Isolation(one_user=users, no_egress=sandbox.warning.partition("because ")[2])

    def rejection(self, spec: PodSpec) -> str:
        return ""

    def machine_ports(self, spec: PodSpec, *, is_deployed: bool) -> list[str]:
        """Only a deployment is reached from outside, as on Kubernetes, where only it has a Service."""
        return [port.name for port in spec.ports if port.public and is_deployed]

    def hand_over(self, path: Path) -> None:
        os.chown(path, self.ids.owner, self.ids.owner)

    def sandbox(self, spec: PodSpec, folder: Path, store: Path) -> ContainerSandbox:
        return ContainerSandbox(self, spec, folder, store)

    async def collect_images(self, unused_s: float) -> None:
        await self._images.collect(unused_s)

    @asynccontextmanager
    async def image(self, name: str, spec: PodSpec, report: Report) -> AsyncIterator[Image]:
        """Yield one of the pod's images, after pulling it if need be. Raises CannotPull."""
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
            async with self._images.use(name, source, report) as image:
                yield image
        else:
            raise CannotPull(f"{name} is not an image in a registry of KIMO_SOURCE_REGISTRIES")

    def next_address(self) -> str:
        """Return addresses in rotation, so that a route which is out of date leads to no other pod."""
        return str(POD_NETWORK[next(self._addresses) % (POD_NETWORK.num_addresses - 1)])

    async def endpoints_for(self, spec: PodSpec) -> tuple[indexes.Indexes, list[routing.Endpoint]]:
        """Return the machine's package indexes, and all servers that the pod may reach at any address."""
        if self._refresh.done():
            self._endpoints = self._refresh
            if time.monotonic() - self._resolved_at > RESOLVED_FOR_S:  # No start waits for this.
                self._refresh = asyncio.create_task(self._resolve_indexes())
        further = await asyncio.to_thread(routing.resolve, spec.further_hosts) if spec.further_hosts else []
        return await asyncio.shield(self._indexes), [*await asyncio.shield(self._endpoints), *further]

    async def _resolve_indexes(self) -> list[routing.Endpoint]:
        self._resolved_at = time.monotonic()
        return await asyncio.to_thread(routing.resolve, (await self._indexes).endpoints)
