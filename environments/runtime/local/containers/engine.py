"""The local node's container engine. It tests what works on this host, and makes each pod's sandbox."""

import os
from collections.abc import Collection
from pathlib import Path

from environments.runtime.local.containers.ids import SUBORDINATE_IDS_HINT
from environments.runtime.local.containers.resources import Programs, SharedResources
from environments.runtime.local.containers.sandbox import ContainerSandbox
from environments.runtime.local.disks import remove_tree
from environments.runtime.local.engine import CannotStart
from environments.runtime.spec import BUILTIN_IMAGE, USER_ID, Limits, Owner, PodRef, PodSpec
from environments.runtime.workloads import Isolation
from kimo.core.storage.disk import Disk

TRIAL_POD = PodSpec(
    ref=PodRef(Owner("node", "trial", "")),
    image=BUILTIN_IMAGE,
    command=("sh", "-c", ":"),
    limits=Limits(0.1, 64, 64),
    user=USER_ID,
    egress=("0.0.0.0/32",),  # This starts pasta, but allows no destination.
)


class ContainerEngine:
    isolation = Isolation()

    def __init__(
        self, programs: Programs, state: Path, private: Collection[Path], disk: Disk, architecture: str
    ):
        """Move this process, which must have no threads, into namespaces of its own. Raises OSError."""
        self._state, self._shared = state, SharedResources(programs, state, private, disk, architecture)

    async def start(self) -> None:
        """Run a trial container, and set `isolation` from the result. Raises OSError if containers fail."""
        self._shared.start()
        remove_tree(folder := self._state / "trial")
        async with self.sandbox(TRIAL_POD, folder, folder) as sandbox:
            await sandbox.pull(lambda _: None)
            await sandbox.open([], "", {})
            with Path(os.devnull).open("w") as output:
                async with sandbox.run(TRIAL_POD.main, [], output.fileno()) as container:
                    if code := await container.wait():
                        raise CannotStart(f"a trial container exited with code {code}")
        hint = "" if self._shared.ids.has_many_users else SUBORDINATE_IDS_HINT
        self.isolation = Isolation(
            single_user_hint=hint, egress_problem=sandbox.warning.partition("because ")[2]
        )

    def rejection_reason(self, spec: PodSpec) -> str:
        """Return no reason to reject the pod, since containers can run any spec."""
        return ""

    def machine_ports(self, spec: PodSpec, *, is_deployed: bool) -> list[str]:
        """Return the names of the ports to publish on the host. As on Kubernetes, only deployments do."""
        return [port.name for port in spec.ports if port.public and is_deployed]

    def chown_to_pod_user(self, path: Path) -> None:
        """Make the pods' user 1000 the owner of a file that the node has created."""
        os.chown(path, self._shared.ids.owner, self._shared.ids.owner)

    def sandbox(self, spec: PodSpec, folder: Path, store: Path) -> ContainerSandbox:
        return ContainerSandbox(self._shared, spec, folder, store)

    async def collect_images(self, unused_s: float) -> None:
        await self._shared.images.collect(unused_s)
