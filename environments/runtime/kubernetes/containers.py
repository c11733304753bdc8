"""Pure functions that turn a spec into the containers of a pod's manifest."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from environments.runtime import passwd, seeds, storage
from environments.runtime.kubernetes import users
from environments.runtime.spec import (
    ALIAS_VARIABLE,
    DEBUG_FOLDER,
    DEBUG_VARIABLE,
    DEFAULT_PATH,
    DEFAULT_USER_VARIABLE,
    FILES_FOLDER,
    FILES_VARIABLE,
    MAIN,
    ROOT_CAPABILITIES,
    USER_ID,
    WORKSPACE_FOLDER,
    WORKSPACE_VARIABLE,
    DebugContainer,
    InitContainer,
    KnownVolumes,
    Mount,
    PodSpec,
    Probe,
    ProgramSpec,
)

Manifest = dict[str, Any]

SERVICE_PREFIX = "service-"
SEEDER = "seed"
INIT_CONTAINER = "prelude"
COPY_SHELL, COPY_PASSWD, CHOWN = "copy-shell", "copy-passwd", "chown"
COPY_TOOLS, COPY_VOLUMES = "copy-tools", "volumes"
MOUNT_POINTS = "mount-points"
INIT_CONTAINERS = (
    MOUNT_POINTS,
    COPY_SHELL,
    COPY_PASSWD,
    SEEDER,
    INIT_CONTAINER,
    COPY_TOOLS,
    COPY_VOLUMES,
    CHOWN,
)
# A VOLUME in one of these is not kept, since Kimo or the container runtime has its own mounts there.
RESERVED_FOLDERS = ("/kimo/", "/dev/", "/proc/", "/sys/")
SEED_KEY = "scratch.tar.gz"
SECRET_FILE_KEY = "secret-file"
FROZEN_CPU = "10m"  # The least that the kernel can keep to: 1 ms in each 100.
SCRATCH, STORE, DEBUG, ACCOUNT, TOOLS = "scratch", "store", "debug", "account", "tools"
PRE_STOP = Path(__file__).with_name("pre_stop.sh").read_text()
START_AS_USER = Path(__file__).with_name("start_as_user.sh").read_text()
# The hook checks ten times a second, and keeps shells stopped for half of the grace at most.
PRE_STOP_CHECKS_PER_GRACE_S = 5
FILES_MOUNT = {"name": "files", "mountPath": FILES_FOLDER, "readOnly": True}
DEBUG_MOUNT = {"name": DEBUG, "mountPath": DEBUG_FOLDER}
PASSWD_MOUNT = {"name": ACCOUNT, "mountPath": "/etc/passwd", "subPath": "passwd", "readOnly": True}
ACCOUNT_MOUNT = {"name": ACCOUNT, "mountPath": "/kimo/account", "readOnly": True}


def container_name(service: str) -> str:
    """Return the name of a service's container, or for an empty name, that of the main container."""
    return SERVICE_PREFIX + service if service else MAIN


def service_name(container: str) -> str:
    """Return the name of the service that the named container runs, or "" if it is no service's."""
    return container.removeprefix(SERVICE_PREFIX) if container.startswith(SERVICE_PREFIX) else ""


def is_own_init_container(name: str) -> bool:
    """Return whether an init container is Kimo's, and not one that an admission webhook has added."""
    return name in INIT_CONTAINERS or name.startswith(f"{COPY_VOLUMES}-")


def kept_folders(spec: PodSpec, program: ProgramSpec) -> dict[str, str]:
    """Return the name under `spec.image_volumes` of each VOLUME folder that is kept for the program."""
    taken = {PASSWD_MOUNT["mountPath"], *(mount.folder for mount in spec.mounts)}
    return {
        folder: storage.image_volume_name(program.name, folder)
        for folder in spec.volume_folders.get(program.name, KnownVolumes()).paths
        if folder not in taken and not f"{folder}/".startswith(RESERVED_FOLDERS)
    }


def volume_name(mount: Mount) -> str:
    return mount.volume or STORE


def workspace_mount(spec: PodSpec) -> Manifest:
    """Return the mount of the workspace that begins as `spec.scratch`."""
    source = {"name": STORE, "subPath": spec.store_path} if spec.store_path else {"name": SCRATCH}
    return source | {"mountPath": WORKSPACE_FOLDER}


def millicores(cpu: float) -> str:
    return f"{round(cpu * 1000)}m"


def needs_account(spec: PodSpec) -> bool:
    """Return whether the pod gets a copy of its image's /etc/passwd, in which its user has an account.

    The copy is read-only. Root and the image's own USER keep the image's file, so that they can add users.
    """
    return not (spec.is_helper or spec.user == 0 or (spec.user is None and spec.own_users))


def account_home(spec: PodSpec) -> str:
    home = spec.env.get("HOME", WORKSPACE_FOLDER)
    return "/" if set(home) & set(":\n") else home


def passwd_of(spec: PodSpec) -> str:
    """Return the pod's copy of /etc/passwd, or nothing if it needs none or has to make it by itself."""
    if not (needs_account(spec) and spec.image_passwd):
        return ""
    user = USER_ID if spec.user is None else spec.user
    return passwd.with_user(spec.image_passwd, user, user, account_home(spec), "/bin/sh")


def secret_files(spec: PodSpec) -> dict[str, bytes]:
    """Return the content of the pod's "files" Secret: its files, seed archive and secret file, by key."""
    seed = {SEED_KEY: seeds.archive(spec.scratch)} if spec.scratch else {}
    secret = {SECRET_FILE_KEY: spec.secret_file.content.encode()} if spec.secret_file else {}
    return spec.files | seed | secret | (spec.init_container.files if spec.init_container else {})


def container(spec: PodSpec, program: ProgramSpec) -> Manifest:
    """Return the manifest of the container that runs the pod's main command or one of its services."""
    is_main, user = not program.name, users.main_account(spec)
    starts_as_root = bool(is_main and user and user[0] and users.declared_user(spec))
    paths = {mount.variable: mount.folder for mount in spec.mounts}
    mounts = [volume_mount(mount) for mount in spec.mounts]
    if spec.scratch is not None:
        paths = {WORKSPACE_VARIABLE: WORKSPACE_FOLDER, **paths}
        mounts.append(workspace_mount(spec))
    if spec.scratch_alias:
        paths[ALIAS_VARIABLE] = spec.scratch_alias
        mounts.append(workspace_mount(spec) | {"mountPath": spec.scratch_alias})
    mounts += [volume_mount(each) | {"mountPath": alias} for each in spec.mounts for alias in each.aliases]
    home = next(iter(paths.values()), "/tmp")
    paths |= {variable: f"{home}/{path}" for variable, path in spec.paths.items()}
    if spec.files:
        paths[FILES_VARIABLE] = FILES_FOLDER
        mounts.append(FILES_MOUNT)
    if is_main and (file := spec.secret_file):
        paths[file.variable] = file.path
        mounts.append(FILES_MOUNT | {"mountPath": file.path, "subPath": SECRET_FILE_KEY})
    if is_main and spec.allows_debugging:
        mounts.append(DEBUG_MOUNT | {"readOnly": True})
    if program.image == spec.image and needs_account(spec):
        mounts.append(ACCOUNT_MOUNT if starts_as_root else PASSWD_MOUNT)
    for folder, copy in kept_folders(spec, program).items():
        mounts.append({"name": STORE, "mountPath": folder, "subPath": f"{spec.image_volumes}/{copy}"})
    # A plain variable would hide a secret of the same name.
    plain = {"HOST": "0.0.0.0", "HOME": home, **program.env}.items()
    env = {name: value for name, value in plain if name not in (spec.secret_env or {})}
    env |= spec.port_variables(program, spec.port_numbers) | paths
    env |= {DEFAULT_USER_VARIABLE: users.declared_user(spec)} if starts_as_root else {}
    command = _start_as_user(spec) if starts_as_root else program.command
    manifest = base(spec, container_name(program.name), program.image, command, env, _capabilities(spec))
    if spec.own_users and not spec.is_helper:
        manifest["securityContext"]["allowPrivilegeEscalation"] = True
    if spec.is_builder:  # The container runtimes' own AppArmor profile forbids every mount.
        manifest["securityContext"]["appArmorProfile"] = {"type": "Unconfined"}
    if starts_as_root:
        manifest = _run_as_root(manifest, spec)
    elif spec.own_users and program.user is not None:
        manifest = run_as(manifest, (program.user, program.user))
    return manifest | drop_empty(
        {
            "workingDir": spec.starts_at_home(program) and home,
            "envFrom": spec.secret_env and [{"secretRef": {"name": f"{spec.ref.name}-env"}}],
            "ports": is_main and [{"containerPort": port.number} for port in spec.ports],
            "volumeMounts": mounts,
            "readinessProbe": program.probe and _probe(program.probe, spec.port_numbers),
            "lifecycle": spec.grace_s > 1 and _pre_stop(spec.grace_s, is_root=starts_as_root),
        }
    )


def seed_container(spec: PodSpec, image: str) -> Manifest:
    """Return the init container that unpacks `spec.scratch` into the workspace."""
    command = ("tar", "-xozf", f"{FILES_FOLDER}/{SEED_KEY}", "-C", WORKSPACE_FOLDER)
    manifest = run_as(base(spec, SEEDER, image, command), users.filling_account(spec))
    return manifest | {"volumeMounts": [workspace_mount(spec), FILES_MOUNT]}


def init_container(spec: PodSpec, program: InitContainer) -> Manifest:
    """Return the manifest of the spec's own init container, which has the workspace and $FILES."""
    env = {"HOST": "0.0.0.0", WORKSPACE_VARIABLE: WORKSPACE_FOLDER, FILES_VARIABLE: FILES_FOLDER}
    env |= {"PORT": str(spec.port_numbers[program.port])} if program.port else {}
    if program.awaited_snapshot and (declared := users.declared_user(spec)):  # It gives files their owners.
        env[DEFAULT_USER_VARIABLE] = declared
        manifest = base(spec, INIT_CONTAINER, program.image, program.command, env, users.FILE_CAPABILITIES)
        manifest = _run_as_root(manifest, spec)
    else:
        manifest = base(spec, INIT_CONTAINER, program.image, program.command, env)
        manifest = run_as(manifest, users.filling_account(spec))
    return manifest | {
        "volumeMounts": [workspace_mount(spec), FILES_MOUNT],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def ephemeral_container(debug: DebugContainer) -> Manifest:
    """Return the manifest of a debug container. Kubernetes counts what it uses against the pod's limits."""
    return {
        "name": debug.name,
        "image": debug.image,
        "command": [_escape(word) for word in debug.command],
        "env": [{"name": DEBUG_VARIABLE, "value": DEBUG_FOLDER}],
        "volumeMounts": [DEBUG_MOUNT],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }


def drop_empty(fields: Manifest) -> Manifest:
    return {name: value for name, value in fields.items() if value}


def volume_mount(mount: Mount) -> Manifest:
    source = {"name": volume_name(mount), "mountPath": mount.folder}
    return source | drop_empty({"subPath": mount.path, "readOnly": mount.read_only})


def base(
    spec: PodSpec,
    name: str,
    image: str,
    command: Sequence[str],
    env: dict[str, str] | None = None,
    capabilities: Sequence[str] = (),
) -> Manifest:
    """Return the manifest of a container that has the pod's limits, these capabilities, and no mounts."""
    limits = {
        "cpu": millicores(spec.limits.cpu),
        "memory": f"{spec.limits.memory_mib}Mi",
        "ephemeral-storage": f"{spec.limits.disk_mib}Mi",
    }
    return drop_empty(
        {
            "name": name,
            "image": image,
            "imagePullPolicy": image in spec.always_pulled and "Always",
            "command": [_escape(word) for word in command],
            "env": [{"name": key, "value": _escape(value)} for key, value in (env or {}).items()],
            "resources": {"requests": limits, "limits": limits},
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": drop_empty({"drop": ["ALL"], "add": list(capabilities)}),
            },
        }
    )


def run_as(manifest: Manifest, account: tuple[int, int] | None) -> Manifest:
    """Return the container, changed to run with these user and group ids. None leaves it as it is."""
    if account is None:
        return manifest
    ids = {"runAsNonRoot": account[0] != 0, "runAsUser": account[0], "runAsGroup": account[1]}
    return manifest | {"securityContext": manifest["securityContext"] | ids}


def _run_as_root(manifest: Manifest, spec: PodSpec) -> Manifest:
    """Return the container, changed to start as root, in the group of the user that it will become."""
    return run_as(manifest, (0, users.filling_account(spec)[1]))


def _start_as_user(spec: PodSpec) -> tuple[str, ...]:
    """Return the arguments with which a main container that starts as root runs its command as its user."""
    copy = f"{ACCOUNT_MOUNT['mountPath']}/passwd"
    return ("/bin/sh", "-c", START_AS_USER, "sh", copy, "idle" if spec.is_idle else "", *spec.command)


def _capabilities(spec: PodSpec) -> Sequence[str]:
    """Return the capabilities that root has in the pod's main command and services."""
    usual = users.FILE_CAPABILITIES if spec.is_helper else ROOT_CAPABILITIES
    return sorted({*spec.capabilities, *(usual if spec.own_users else ())})


def _pre_stop(grace_s: int, *, is_root: bool) -> Manifest:
    """Return the hook that passes SIGTERM through shells. In an image with no `sh` it fails, harmlessly."""
    # Root must not find a program that the pod's user has put into the workspace.
    shell, script = ("/bin/sh", f"PATH={DEFAULT_PATH}\n{PRE_STOP}") if is_root else ("sh", PRE_STOP)
    command = [shell, "-c", script, "sh", str(grace_s * PRE_STOP_CHECKS_PER_GRACE_S)]
    return {"preStop": {"exec": {"command": command}}}


def _probe(probe: Probe, numbers: dict[str, int]) -> Manifest:
    """Return the manifest of a readiness probe. `numbers` has the pod's ports by name."""
    port = {"port": probe.port_number(numbers)}
    return {
        **({"httpGet": {**port, "path": probe.path}} if probe.path else {"tcpSocket": port}),
        "periodSeconds": probe.period_s,
        "failureThreshold": probe.failure_threshold,
    }


def _escape(text: str) -> str:
    """Double each $, since the kubelet expands $(NAME) in commands and variables, and turns $$ into $."""
    return text.replace("$", "$$")
