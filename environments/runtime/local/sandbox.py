"""How a command is confined on this machine."""

import logging
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from environments.runtime.local import pretend_root, roots
from environments.runtime.spec import USER_ID

NOBODY = 65534
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/opt", "/nix/store")
# Not all of /etc: it may hold this user's secrets.
SYSTEM_SETTINGS = (
    *("alternatives", "ca-certificates", "fonts", "gai.conf", "group", "hosts", "ld.so.cache", "localtime"),
    *("mime.types", "nsswitch.conf", "os-release", "passwd", "pki/ca-trust", "pki/tls/certs", "protocols"),
    *("resolv.conf", "services", "ssl/certs", "ssl/openssl.cnf", "terminfo"),
)
PATH = os.pathsep.join([str(Path(sys.executable).parent), "/usr/local/bin", "/usr/bin", "/bin"])
LEAVE_ROOT = (
    *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"),
    *("--inh-caps=-all", "--bounding-set=-all", "--no-new-privs"),
)

log = logging.getLogger(__name__)


class Bind(NamedTuple):
    variable: str
    source: Path
    folder: str
    read_only: bool


@dataclass(frozen=True)
class Sandbox:
    bwrap: str | None
    hidden: Sequence[Path]
    """Kimo's data, which must stay out of sight even if it lies under a system folder."""

    @classmethod
    def detect(cls, bwrap: str | None, hidden: Sequence[Path]) -> "Sandbox":
        sandbox, problem = cls(bwrap or shutil.which("bwrap"), hidden), "it is not installed"
        if sandbox.bwrap:
            trial = subprocess.run(
                sandbox.shell([], 1), input=b"true", capture_output=True, env={"PATH": PATH}
            )
            if trial.returncode == 0:
                return sandbox
            problem = trial.stderr.decode(errors="replace").strip()
        log.warning(
            "Bubblewrap cannot be used (%s). Workloads run as plain processes, NOT ISOLATED.", problem
        )
        return replace(sandbox, bwrap=None)

    def hand_over(self, path: Path) -> None:
        if self.bwrap and os.geteuid() == 0:
            os.chown(path, NOBODY, NOBODY)

    @cached_property
    def has_user_namespaces(self) -> bool:
        trial = subprocess.run(
            self.shell([], 1, user=0), input=b"true", capture_output=True, env={"PATH": PATH}
        )
        return bool(self.bwrap) and trial.returncode == 0

    def shell(
        self,
        binds: list[Bind],
        disk_mib: int,
        user: int | None = None,
        capabilities: tuple[str, ...] = (),
        *,
        root: Path | None = None,
        is_builder: bool = False,
    ) -> list[str]:
        """A confined shell that reads `script` from its input. With a `root`, it is that image's shell."""
        if not self.bwrap:
            return ["/bin/sh", "-s"]
        arguments = [self.bwrap, "--die-with-parent", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
        arguments += ["--proc", "/proc", "--dev", "/dev", "--dir", "/sys", "--cap-drop", "ALL"]
        for scratch in ("/tmp", "/dev/shm"):
            arguments += ["--perms", "1777", "--size", str(disk_mib * 2**20), "--tmpfs", scratch]
        arguments += self._system()
        for bind in binds:
            arguments += _mount("--ro-bind" if bind.read_only else "--bind", str(bind.source), bind.folder)
        if root:
            arguments += _mount("--ro-bind", str(root), roots.IMAGE_FOLDER)
            arguments += self._own_files()
        arguments += ["--remount-ro", "/", "--chdir", "/"]
        if os.geteuid() == 0:
            # Root can mount what only root can reach. These last until it has become nobody.
            arguments += [
                word for cap in ("SETUID", "SETGID", "SETPCAP") for word in ("--cap-add", f"CAP_{cap}")
            ]
            arguments += LEAVE_ROOT
        posing_user = USER_ID if user is None else user
        if root:
            arguments += [str(Path(self.bwrap).resolve())]
            arguments += roots.arguments(root, [bind.folder for bind in binds], posing_user, capabilities)
        elif user is not None or capabilities:
            arguments += _posing_as(posing_user, capabilities)
        if is_builder:
            arguments += pretending_root()
        return [*arguments, "/bin/sh", "-s"]

    def script(
        self,
        command: tuple[str, ...],
        env: dict[str, str],
        binds: list[Bind],
        paths: dict[str, str],
        before: str,
        folder: str = "",
    ) -> bytes:
        """Variables go this way, so that none shows in `ps`, or reaches a program that is still root."""
        places = {bind.variable: self.locate(bind.folder, binds) for bind in binds}
        home = places[binds[0].variable] if binds else "/tmp"
        places |= {variable: f"{home}/{path}" for variable, path in paths.items()}
        variables = {"HOME": home, "LANG": "C.UTF-8", **env, **places}
        steps = [["cd", folder or home], ["export", *map("=".join, variables.items())]]
        start = f"exec {shlex.join(command)} </dev/null"
        return f"{' && '.join(map(shlex.join, steps))} && {before} && {start}\n".encode()

    def locate(self, path: str, binds: list[Bind]) -> str:
        """With no bubblewrap nothing is mounted, so each folder is where it is on the machine."""
        for bind in [] if self.bwrap else binds:
            if f"{path}/".startswith(f"{bind.folder}/"):
                return str(bind.source) + path.removeprefix(bind.folder)
        return path

    def _own_files(self) -> Iterator[str]:
        """Bubblewrap itself, which may have been fetched with its libraries."""
        assert self.bwrap
        program = Path(self.bwrap).resolve()
        if not any(program.is_relative_to(folder) for folder in SYSTEM):
            for path in (program, program.parent.with_name("lib")):
                yield from _mount("--ro-bind-try", str(path), str(path))

    def _system(self) -> Iterator[str]:
        shown = sorted({*SYSTEM, sys.prefix, sys.base_prefix} - {"/"})
        for path in (*shown, *(f"/etc/{name}" for name in SYSTEM_SETTINGS)):
            yield from _mount("--ro-bind-try", path, path)
        for secret in self.hidden:
            is_covered = any(secret != other and secret.is_relative_to(other) for other in self.hidden)
            if any(secret.is_relative_to(path) for path in shown) and secret.exists() and not is_covered:
                yield from ("--tmpfs",) if secret.is_dir() else ("--ro-bind", os.devnull)
                yield str(secret)


def holds_python(folder: str) -> bool:
    """A mount there would hide the Python that workloads are given."""
    return any(Path(prefix).is_relative_to(folder) for prefix in (sys.prefix, sys.base_prefix))


def pretending_root() -> list[str]:
    return [sys.executable, "-I", "-S", "-c", Path(pretend_root.__file__).read_text()]


def _posing_as(user: int, capabilities: tuple[str, ...]) -> list[str]:
    """In a user namespace of its own, so that neither gives any right over the machine."""
    kept = ",".join(["-all", *(f"+{name.lower()}" for name in capabilities)])
    return [
        *("unshare", f"--map-user={user}", f"--map-group={user}", "--keep-caps"),
        *("setpriv", f"--inh-caps={kept}", f"--ambient-caps={kept}", f"--bounding-set={kept}"),
    ]


def _mount(option: str, source: str, folder: str) -> Iterator[str]:
    for parent in reversed(Path(folder).parents[:-1]):
        yield from ("--dir", str(parent))  # Left to itself, bubblewrap makes these private to root.
    yield from (option, source, folder)
