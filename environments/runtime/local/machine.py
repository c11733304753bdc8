"""The folders and state of the local node that all of its pods share."""

import asyncio
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil

from environments.runtime.local.disks import VolumeFolders
from environments.runtime.local.engine import Engine
from environments.runtime.local.protocol import NodeDiagnosis
from environments.runtime.nodes import NodeInfo
from environments.runtime.pod import Pod
from environments.runtime.spec import Mount, PodSpec

# Not the machine's host name, which changes as a laptop moves between networks.
NODE_NAME = "local"


class Machine:
    def __init__(
        self, engine: Engine, store: Path, state: Path, public_host: str, report: Callable[[Pod], None]
    ) -> None:
        """Public ports listen on `public_host`, and `report` is called with each new status of a pod."""
        self.engine, self.store, self.public_host, self.report = engine, store, public_host, report
        self.volumes = VolumeFolders(store.with_name("volumes"), engine.chown_to_pod_user)
        self.scratch, self._cordon_marker = state / "files", state / "cordoned"
        self.schedulable = asyncio.Event()
        if not self._cordon_marker.exists():
            self.schedulable.set()

    def cordon(self, *, cordoned: bool, persist: bool) -> None:
        """Keep new pods waiting, or let them start. With `persist`, a cordon outlasts a node restart."""
        if cordoned and persist:
            self._cordon_marker.touch()
        else:
            self._cordon_marker.unlink(missing_ok=True)
        if cordoned:
            self.schedulable.clear()
        else:
            self.schedulable.set()

    def describe(self) -> NodeInfo:
        cpus, memory_mib = psutil.cpu_count() or 1, psutil.virtual_memory().total // 2**20
        return NodeInfo(NODE_NAME, NODE_NAME, "", not self.schedulable.is_set(), cpus, memory_mib)

    def diagnose(self) -> NodeDiagnosis:
        """Try to write a file among the workspaces, and return any error with the engine's isolation."""
        try:
            with tempfile.TemporaryFile(dir=self.store, buffering=0) as file:
                file.write(b".")
        except OSError as error:
            return NodeDiagnosis(self.engine.isolation, write_error=f"{self.store}: {error.strerror}.")
        return NodeDiagnosis(self.engine.isolation, write_error="")

    def source_of(self, mount: Mount) -> Path:
        """Return the folder of this machine that the mount refers to."""
        return (self.volumes.root / mount.volume if mount.volume else self.store) / mount.path

    def persistent_folders(self, spec: PodSpec) -> dict[Path, int]:
        """Return the writable folders that outlive the pod, each with its size in MiB if it is a volume."""
        writable = [mount for mount in spec.mounts if not mount.read_only and (mount.path or mount.volume)]
        folders = {self.source_of(mount): mount.size_mib for mount in writable}
        return folders | {self.store / path: 0 for path in (spec.store_path, spec.image_volumes) if path}
