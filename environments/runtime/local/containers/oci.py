"""Builds a container's config.json for crun, with pure functions. See the OCI runtime specification."""

import errno
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from environments.runtime.local.containers import syscalls
from environments.runtime.local.containers.accounts import Account
from environments.runtime.local.engine import MAX_PROCESSES, Bind
from environments.runtime.spec import DEFAULT_USER_VARIABLE, ROOT_CAPABILITIES, PodSpec

Json = dict[str, Any]

# Helper pods copy and remove workspaces, whose files can belong to any user.
HELPER_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID")
GUEST_THREADS = 128
MASKED_PATHS = (
    *(f"/proc/{name}" for name in ("acpi", "kcore", "keys", "scsi", "timer_list", "interrupts")),
    *("/sys/firmware", "/sys/devices/virtual/powercap"),
)
READ_ONLY_PATHS = tuple(f"/proc/{name}" for name in ("bus", "fs", "irq", "sys", "sysrq-trigger"))
# These reach parts of the kernel that have no namespaces, or that are often exploited.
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
class ContainerSpec:
    spec: PodSpec
    command: Sequence[str]
    env: dict[str, str]
    working_dir: str
    account: Account
    root: str
    binds: Sequence[Bind]
    proc_dir: str
    """The folder in /proc of the process whose namespaces the pod's containers share."""
    has_many_users: bool
    may_allocate: bool
    """Whether the node answers its fallocate calls. If not, they all fail as unsupported."""


def build_config(container: ContainerSpec) -> Json:
    """Return the container's OCI config.json. It shares all namespaces with its pod but pid and mount."""
    shared = {"user": "user", "network": "net", "ipc": "ipc", "uts": "uts"}
    namespaces = [{"type": kind, "path": f"{container.proc_dir}/ns/{name}"} for kind, name in shared.items()]
    # crun would become root while it sets the container up, unless it is told that there is no such user.
    only_ids = {"uidMappings": container.account.uid, "gidMappings": container.account.gid}
    maps = {name: [{"containerID": id, "hostID": 0, "size": 1}] for name, id in only_ids.items()}
    return {
        "ociVersion": "1.0.2",
        "root": {"path": container.root},
        "process": exec_config(container) if _restores_snapshot(container) else _process_config(container),
        "mounts": _mounts_config(container),
        "linux": {
            "namespaces": [*namespaces, {"type": "pid"}, {"type": "mount"}],
            **({} if container.has_many_users else maps),
            "maskedPaths": MASKED_PATHS,
            "readonlyPaths": READ_ONLY_PATHS,
            "seccomp": _seccomp_config(container),
        },
    }


def exec_config(container: ContainerSpec) -> Json:
    """Return the `process` of an exec in the container. It is root's if the pod is to switch users."""
    process, account = _process_config(container), container.account
    if not (container.spec.switches_users and container.has_many_users):
        return process
    env = container.env | {DEFAULT_USER_VARIABLE: f"{account.uid}:{account.gid}"}
    env |= {"KIMO_KEEPS_AMBIENT": "1"} if process["capabilities"]["ambient"] else {}
    held = dict.fromkeys(("effective", "permitted"), process["capabilities"]["bounding"])
    return process | {
        "env": [f"{name}={value}" for name, value in env.items()],
        "user": {"uid": 0, "gid": 0, "umask": 0o022},
        "capabilities": process["capabilities"] | held,
    }


def _restores_snapshot(container: ContainerSpec) -> bool:
    """Return whether this is the init container that receives a snapshot, and gives files their owners."""
    init = container.spec.init_container
    return bool(init and init.awaited_snapshot and container.command[-len(init.command) :] == init.command)


def _process_config(container: ContainerSpec) -> Json:
    """Return the `process` section of config.json. A non-root user holds only requested capabilities."""
    spec, account = container.spec, container.account
    requested = HELPER_CAPABILITIES if spec.is_helper else spec.capabilities
    # The guest must see into the processes of other users, to find their ports and their children.
    names = {*ROOT_CAPABILITIES, *requested, *(["SYS_PTRACE"] if spec.allows_exec else [])}
    names -= {"NET_ADMIN"} if spec.egress or spec.egress_limit else set()  # It could take over the router.
    bounding = [f"CAP_{name}" for name in sorted(names)]
    ambient = [] if account.uid == 0 else [name for name in bounding if name[4:] in requested]
    effective = bounding if account.uid == 0 else ambient
    groups = account.groups if container.has_many_users else ()
    return {
        "args": container.command,
        "env": [f"{name}={value}" for name, value in container.env.items()],
        "cwd": container.working_dir,
        "user": {"uid": account.uid, "gid": account.gid, "additionalGids": groups, "umask": 0o022},
        "capabilities": {
            "bounding": bounding,
            "effective": effective,
            "permitted": effective,
            "inheritable": ambient,
            "ambient": ambient,
        },
        "rlimits": [
            {"type": "RLIMIT_NPROC", "soft": MAX_PROCESSES, "hard": MAX_PROCESSES + GUEST_THREADS},
            {"type": "RLIMIT_CORE", "soft": 0, "hard": 0},
        ],
        # If the host itself runs out of memory, the kernel takes a workload before it takes Kimo.
        "oomScoreAdj": 500,
    }


def _mounts_config(container: ContainerSpec) -> list[Json]:
    """Return the `mounts` section of config.json: /proc, /sys, /dev, /dev/pts and the container's binds."""

    def mount(kind: str, folder: str, *options: str) -> Json:
        return {"type": kind, "source": kind, "destination": folder, "options": ["nosuid", *options]}

    return [
        mount("proc", "/proc", "noexec", "nodev"),
        mount("sysfs", "/sys", "noexec", "nodev", "ro"),
        mount("tmpfs", "/dev", "mode=755", "size=1m", "nr_inodes=256"),
        mount("devpts", "/dev/pts", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "max=256"),
        *(
            {"type": "bind", "source": str(bind.source), "destination": bind.folder, "options": ["bind"]}
            for bind in container.binds
        ),
    ]


def _seccomp_config(container: ContainerSpec) -> Json:
    """Return the `seccomp` section of config.json, which allows every system call but the dangerous ones."""

    def block(code: int, *calls: str, when: Json | None = None) -> Json:
        """Return a rule that makes the calls do nothing and return that errno, if `when` matches."""
        return {"names": calls, "action": "SCMP_ACT_ERRNO", "errnoRet": code, "args": [when] if when else []}

    def arg_equals(index: int, value: int, mask: int = 2**32 - 1) -> Json:
        return {"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}

    rules = [
        block(errno.EPERM, *FORBIDDEN_CALLS),
        *(block(errno.ENOTTY, "ioctl", when=arg_equals(1, each, mask=0xFFFF)) for each in ALLOCATING_IOCTLS),
        *(block(errno.EAFNOSUPPORT, "socket", when=arg_equals(0, each)) for each in FORBIDDEN_SOCKETS),
    ]
    if not container.may_allocate:
        rules.append(block(errno.EOPNOTSUPP, "fallocate"))
    if "SYS_ADMIN" not in container.spec.capabilities:
        # In a user namespace of its own, a process could mount a tmpfs whose memory no limit counts.
        new_user = arg_equals(0, syscalls.NEW_USER, mask=syscalls.NEW_USER)
        rules += [block(errno.EPERM, "clone", "unshare", when=new_user), block(errno.ENOSYS, "clone3")]
        # A child with a parent outside the container would not be found among its processes.
        rules.append(block(errno.EPERM, "clone", when=arg_equals(0, CLONE_PARENT, mask=CLONE_PARENT)))
    if container.spec.is_builder and not container.has_many_users:
        # buildah and package managers expect many users, so these calls succeed and do nothing.
        rules.append(block(0, *OWNER_CALLS))
    return {
        "defaultAction": "SCMP_ACT_ALLOW",
        "architectures": ["SCMP_ARCH_X86", "SCMP_ARCH_ARM"],  # Many CTF challenges are 32-bit programs.
        "flags": ["SECCOMP_FILTER_FLAG_SPEC_ALLOW"],
        "syscalls": rules,
    }
