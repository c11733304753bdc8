"""Process 1 of each container, as with `docker run --init`: it passes signals on, and reaps orphans."""

import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from environments.runtime.local.containers import mounts
from environments.runtime.local.engine import Bind

FOLDER = "/dev/.init"
# The entry point of s6-overlay, which insists on being process 1 itself.
S6_INIT = "/init"


class Init(NamedTuple):
    bind: Bind
    prefix: tuple[str, ...]

    def wrap(self, command: tuple[str, ...]) -> tuple[str, ...]:
        """Return the arguments that run the command under dumb-init, unless it is an init itself."""
        return command if command[0] == S6_INIT else (*self.prefix, "--single-child", "--", *command)


def stage() -> Init:
    """Copy dumb-init to where containers can mount it, and return how they run it.

    It must need nothing of an image. Its wheel is static only on x86-64, so elsewhere its libraries go too.
    """
    entry = next(each for each in metadata.files("dumb-init") or () if each.name == "dumb-init")
    program = Path(entry.locate())
    ldd_output = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
    libraries = [Path(path) for path in re.findall(r"(/\S+) \(0x", ldd_output)]
    (folder := mounts.STAGING / "init").mkdir()
    for file in (program, *libraries):
        shutil.copyfile(file, folder / file.name).chmod(0o755)
    folder.chmod(0o755)
    loader = [f"{FOLDER}/{each.name}" for each in libraries if each.name.startswith("ld-")]
    prefix = (*loader, "--library-path", FOLDER) if loader else ()
    return Init(Bind("", folder, FOLDER, read_only=True), (*prefix, f"{FOLDER}/{program.name}"))
