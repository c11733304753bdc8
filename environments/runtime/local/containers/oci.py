"""A container's config.json for crun, as pure functions. See the OCI runtime specification."""

import errno
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from environments.runtime.local.containers import syscalls
from environments.runtime.local.containers.accounts import Account
from environments.runtime.local.engine import MAX_PROCESSES, Bind
from environments.runtime.spec import PodSpec

Json = dict[str, Any]

# Docker's, but for raw sockets. They give rights in the pod's own namespaces only.
CAPABILITIES = (
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE"),
    *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
)
# Helper pods copy and remove workspaces, whose files can belong to any user.
HELPER_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID")
GUEST_THREADS = 128
MASKED = (
    *(f"/proc/{name}" for name in ("acpi", "kcore", "keys", "scsi", "timer_list", "interrupts")),
    *("/sys/firmware", "/sys/devices/virtual/powercap"),
)
READ_ONLY = tuple(f"/proc/{name}" for name in ("bus", "fs", "irq", "sys", "sysrq-trigger"))
# Parts of the kernel that namespaces do not divide, or that are often the way into it.
FORBIDDEN_CALLS = (
    *("add_key", "keyctl", "request_key", "bpf", "perf_event_open", "userfaultfd", "syslog"),
    *("io_uring_setup", "io_uring_enter", "io_uring_register", "open_by_handle_at"),
)
FORBIDDEN_SOCKETS = (getattr(socket, "AF_VSOCK", 40), getattr(socket, "AF_ALG", 38))
# FS_IOC_RESVSP, FS_IOC_RESVSP64 and FS_IOC_ZERO_RANGE, which are older names for fallocate.
ALLOCATING_IOCTLS = (0x5828, 0x582A, 0x5839)
CLONE_PARENT = 0x8000
OWNER_CALLS = (
    *("chown", "fchown", "fchownat", "lchown", "mknod", "mknodat", "setgroups", "setuid", "setgid"),
    *("setreuid", "setregid", "setresuid", "setresgid", "setfsuid", "setfsgid"),
)


@dataclass(frozen=True)
class Container:
    spec: PodSpec
    command: Sequence[str]
    env: dict[str, str]
    folder: str
    account: Account
    root: str
    binds: Sequence[Bind]
    namespaces: str
    """The folder in /proc of the process whose namespaces the pod's containers share."""
    has_many_users: bool
    may_allocate: bool
    """Whether the node decides its calls of fallocate. If not, they all fail as unsupported."""


def config(container: Container) -> Json:
    """Return the content of config.json."""
    shared = {"user": "user", "network": "net", "ipc": "ipc", "uts": "uts"}
    namespaces = [
        {"type": kind, "path": f"{container.namespaces}/ns/{name}"} for kind, name in shared.items()
    ]
    # crun would become root while it sets the container up, unless it is told that there is no such user.
    only_ids = {"uidMappings": container.account.uid, "gidMappings": container.account.gid}
    maps = {name: [{"containerID": id, "hostID": 0, "size": 1}] for name, id in only_ids.items()}
    return {
        "ociVersion": "1.0.2",
        "root": {"path": container.root},
        "process": _process(container),
        "mounts": _mounts(container),
        "linux": {
            "namespaces": [*namespaces, {"type": "pid"}, {"type": "mount"}],
            **({} if container.has_many_users else maps),
            "maskedPaths": MASKED,
            "readonlyPaths": READ_ONLY,
            "seccomp": _seccomp(container),
        },
    }


def _process(container: Container) -> Json:
    spec, account = container.spec, container.account
    asked = HELPER_CAPABILITIES if spec.is_helper else spec.capabilities
    # The guest must see into the processes of other users, to find their ports and their children.
    names = {*CAPABILITIES, *asked, *(["SYS_PTRACE"] if spec.allows_exec else [])}
    names -= {"NET_ADMIN"} if spec.egress else set()  # It could take over the pod's router.
    bounding = [f"CAP_{name}" for name in sorted(names)]
    granted = [] if account.uid == 0 else [name for name in bounding if name[4:] in asked]
    held = bounding if account.uid == 0 else granted
    groups = account.groups if container.has_many_users else ()
    return {
        "args": container.command,
        "env": [f"{name}={value}" for name, value in container.env.items()],
        "cwd": container.folder,
        "user": {"uid": account.uid, "gid": account.gid, "additionalGids": groups, "umask": 0o022},
        "capabilities": {
            "bounding": bounding,
            "effective": held,
            "permitted": held,
            "inheritable": granted,
            "ambient": granted,
        },
        "rlimits": [
            {"type": "RLIMIT_NPROC", "soft": MAX_PROCESSES, "hard": MAX_PROCESSES + GUEST_THREADS},
            {"type": "RLIMIT_CORE", "soft": 0, "hard": 0},
        ],
        # If the machine itself runs out of memory, the kernel takes a workload before it takes Kimo.
        "oomScoreAdj": 500,
    }


def _mounts(container: Container) -> list[Json]:
    def new(kind: str, folder: str, *options: str) -> Json:
        return {"type": kind, "source": kind, "destination": folder, "options": ["nosuid", *options]}

    return [
        new("proc", "/proc", "noexec", "nodev"),
        new("sysfs", "/sys", "noexec", "nodev", "ro"),
        new("tmpfs", "/dev", "mode=755", "size=1m", "nr_inodes=256"),
        new("devpts", "/dev/pts", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "max=256"),
        *(
            {"type": "bind", "source": str(bind.source), "destination": bind.folder, "options": ["bind"]}
            for bind in container.binds
        ),
    ]


def _seccomp(container: Container) -> Json:
    def answer(number: int, *calls: str, when: Json | None = None) -> Json:
        return {
            "names": calls,
            "action": "SCMP_ACT_ERRNO",
            "errnoRet": number,
            "args": [when] if when else [],
        }

    def argument(index: int, value: int, mask: int = 2**32 - 1) -> Json:
        return {"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}

    rules = [
        answer(errno.EPERM, *FORBIDDEN_CALLS),
        *(answer(errno.ENOTTY, "ioctl", when=argument(1, each, mask=0xFFFF)) for each in ALLOCATING_IOCTLS),
        *(answer(errno.EAFNOSUPPORT, "socket", when=argument(0, each)) for each in FORBIDDEN_SOCKETS),
    ]
    if not container.may_allocate:
        rules.append(answer(errno.EOPNOTSUPP, "fallocate"))
    if "SYS_ADMIN" not in container.spec.capabilities:
        # In a user namespace of its own, a process could mount a tmpfs that nothing counts.
        new_user = argument(0, syscalls.NEW_USER, mask=syscalls.NEW_USER)
        rules += [answer(errno.EPERM, "clone", "unshare", when=new_user), answer(errno.ENOSYS, "clone3")]
        # A child with a parent outside the container would not be found among its processes.
        rules.append(answer(errno.EPERM, "clone", when=argument(0, CLONE_PARENT, mask=CLONE_PARENT)))
    if container.spec.is_builder and not container.has_many_users:
        # buildah and package managers expect many users, so these calls succeed and do nothing.
        rules.append(answer(0, *OWNER_CALLS))
    return {
        "defaultAction": "SCMP_ACT_ALLOW",
        "architectures": ["SCMP_ARCH_X86", "SCMP_ARCH_ARM"],  # Many CTF challenges are 32-bit programs.
        "flags": ["SECCOMP_FILTER_FLAG_SPEC_ALLOW"],
        "syscalls": rules,
    }
