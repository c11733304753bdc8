import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from environments.runtime.local.disks import VolumeFolders
from environments.runtime.local.door import Door
from environments.runtime.local.engine import Engine
from environments.runtime.local.protocol import Rights
from environments.runtime.nodes import Host
from environments.runtime.pod import Pod
from environments.runtime.spec import Mount, PodSpec

# Not the machine's own name, which changes as a laptop moves between networks.
NAME = "local"


@dataclass(frozen=True)
class Machine:
    """What the node lends to each pod."""

    engine: Engine
    store: Path
    volumes: VolumeFolders
    scratch: Path
    door: Door
    report: Callable[[Pod], None]
    public_host: str
    """Where a pod with a public port is to listen."""

    def describe(self) -> Host:
        cpus, memory_mib = psutil.cpu_count() or 1, psutil.virtual_memory().total // 2**20
        return Host(NAME, NAME, "", not self.door.opened.is_set(), cpus, memory_mib)

    def rights(self) -> Rights:
        try:
            with tempfile.TemporaryFile(dir=self.store, buffering=0) as trial:
                trial.write(b".")
        except OSError as error:
            return Rights(self.engine.isolation, cannot_write=f"{self.store}: {error.strerror}.")
        return Rights(self.engine.isolation, cannot_write="")

    def source_of(self, mount: Mount) -> Path:
        return (self.volumes.root / mount.volume if mount.volume else self.store) / mount.path

    def lasting_folders(self, spec: PodSpec) -> dict[Path, int]:
        """Return what a pod can fill outside its own folder, each with its size in MiB if it is a volume."""
        writable = [mount for mount in spec.mounts if not mount.read_only and (mount.path or mount.volume)]
        folders = {self.source_of(mount): mount.size_mib for mount in writable}
        return folders | {self.store / path: 0 for path in (spec.stored_at, spec.image_volumes) if path}
