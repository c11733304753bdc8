"""From a spec to the containers of its pod, as pure functions."""

from pathlib import Path
from typing import Any

from environments.runtime import passwd, seeds
from environments.runtime.spec import (
    ALIAS_VARIABLE,
    FILES_FOLDER,
    FILES_VARIABLE,
    MAIN,
    USER_ID,
    WORKSPACE_FOLDER,
    WORKSPACE_VARIABLE,
    Mount,
    PodSpec,
    Prelude,
    Probe,
    Service,
)

Manifest = dict[str, Any]

SERVICE_PREFIX = "service-"
SEEDER = "seed"
PRELUDE = "prelude"
SEED_KEY = "scratch.tar.gz"
SECRET_FILE_KEY = "secret-file"
FROZEN_CPU = "10m"  # The least that the kernel can keep to: 1 ms in each 100.
SCRATCH, STORE = "scratch", "store"
PRE_STOP = Path(__file__).with_name("pre_stop.sh").read_text()
# The hook checks ten times a second, and holds shells for half of the grace at most.
PRE_STOP_CHECKS_PER_GRACE_S = 5
FILES_MOUNT = {"name": "files", "mountPath": FILES_FOLDER, "readOnly": True}
PASSWD_MOUNT = {"name": "account", "mountPath": "/etc/passwd", "subPath": "passwd", "readOnly": True}


def name_of(service: str) -> str:
    return SERVICE_PREFIX + service if service else MAIN


def volume_of(mount: Mount) -> str:
    return mount.volume or STORE


def workspace_mount(spec: PodSpec) -> Manifest:
    """Return the mount of the workspace that begins as `spec.scratch`."""
    source = {"name": STORE, "subPath": spec.stored_at} if spec.stored_at else {"name": SCRATCH}
    return source | {"mountPath": WORKSPACE_FOLDER}


def millicores(cpu: float) -> str:
    return f"{round(cpu * 1000)}m"


def passwd_of(spec: PodSpec) -> str:
    """Return an /etc/passwd in which the pod's user has an account, or nothing to keep the image's own.

    Root keeps the image's, since it may want to add users and this one is read-only.
    """
    user, home = USER_ID if spec.user is None else spec.user, spec.env.get("HOME", WORKSPACE_FOLDER)
    if user == 0 or not spec.image_passwd:
        return ""
    return passwd.with_user(spec.image_passwd, user, user, home, "/bin/sh")


def files(spec: PodSpec) -> dict[str, bytes]:
    """What the volume named "files" holds."""
    seed = {SEED_KEY: seeds.archive(spec.scratch)} if spec.scratch else {}
    secret = {SECRET_FILE_KEY: spec.secret_file.content.encode()} if spec.secret_file else {}
    return spec.files | seed | secret | (spec.prelude.files if spec.prelude else {})


def container(spec: PodSpec, program: Service) -> Manifest:
    is_main = not program.name
    places = {mount.variable: mount.folder for mount in spec.mounts}
    mounts: list[Manifest] = [
        present({"name": volume_of(m), "mountPath": m.folder, "subPath": m.path, "readOnly": m.read_only})
        for m in spec.mounts
    ]
    if spec.scratch is not None:
        places = {WORKSPACE_VARIABLE: WORKSPACE_FOLDER, **places}
        mounts.append(workspace_mount(spec))
    if spec.scratch_alias:
        places[ALIAS_VARIABLE] = spec.scratch_alias
        mounts.append(workspace_mount(spec) | {"mountPath": spec.scratch_alias})
    home = next(iter(places.values()), "/tmp")
    places |= {variable: f"{home}/{path}" for variable, path in spec.paths.items()}
    if spec.files:
        places[FILES_VARIABLE] = FILES_FOLDER
        mounts.append(FILES_MOUNT)
    if is_main and (file := spec.secret_file):
        places[file.variable] = file.path
        mounts.append(FILES_MOUNT | {"mountPath": file.path, "subPath": SECRET_FILE_KEY})
    if program.image == spec.image and passwd_of(spec):
        mounts.append(PASSWD_MOUNT)
    # A plain variable would hide a secret of the same name.
    plain = {"HOST": "0.0.0.0", "HOME": home, **program.env}.items()
    env = {name: value for name, value in plain if name not in (spec.secret_env or {})}
    env |= spec.port_variables(program, spec.port_numbers) | places
    return present(
        {
            "name": name_of(program.name),
            "image": program.image,
            "command": [_literal(word) for word in program.command],
            "workingDir": spec.starts_at_home(program) and home,
            "env": [{"name": name, "value": _literal(value)} for name, value in env.items()],
            "envFrom": spec.secret_env and [{"secretRef": {"name": f"{spec.ref.name}-env"}}],
            "ports": is_main and [{"containerPort": port.number} for port in spec.ports],
            "volumeMounts": mounts,
            "readinessProbe": program.probe and _probe(program.probe, spec.port_numbers),
            "lifecycle": spec.grace_s > 1 and _pre_stop(spec.grace_s),
            **_confinement(spec, spec.capabilities, can_mount=spec.is_builder),
        }
    )


def seeder(spec: PodSpec, image: str) -> Manifest:
    """Fills a scratch workspace before the others start."""
    return {
        "name": SEEDER,
        "image": image,
        "command": ["tar", "-xozf", f"{FILES_FOLDER}/{SEED_KEY}", "-C", WORKSPACE_FOLDER],
        "volumeMounts": [workspace_mount(spec), FILES_MOUNT],
        **_confinement(spec, ()),
    }


def prelude(spec: PodSpec, program: Prelude) -> Manifest:
    env = {"HOST": "0.0.0.0", WORKSPACE_VARIABLE: WORKSPACE_FOLDER, FILES_VARIABLE: FILES_FOLDER}
    env |= {"PORT": str(spec.port_numbers[program.port])} if program.port else {}
    return {
        "name": PRELUDE,
        "image": program.image,
        "command": [_literal(word) for word in program.command],
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "volumeMounts": [workspace_mount(spec), FILES_MOUNT],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        **_confinement(spec, ()),
    }


def present(fields: Manifest) -> Manifest:
    return {name: value for name, value in fields.items() if value}


def _confinement(spec: PodSpec, capabilities: tuple[str, ...], *, can_mount: bool = False) -> Manifest:
    limits = {
        "cpu": millicores(spec.limits.cpu),
        "memory": f"{spec.limits.memory_mib}Mi",
        "ephemeral-storage": f"{spec.limits.disk_mib}Mi",
    }
    return {
        "resources": {"requests": limits, "limits": limits},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": present({"drop": ["ALL"], "add": list(capabilities)}),
            # The container runtimes' own AppArmor profile forbids every mount.
            **({"appArmorProfile": {"type": "Unconfined"}} if can_mount else {}),
        },
    }


def _pre_stop(grace_s: int) -> Manifest:
    """Return the hook that passes SIGTERM through shells. In an image with no `sh` it fails, harmlessly."""
    command = ["sh", "-c", PRE_STOP, "sh", str(grace_s * PRE_STOP_CHECKS_PER_GRACE_S)]
    return {"preStop": {"exec": {"command": command}}}


def _probe(probe: Probe, numbers: dict[str, int]) -> Manifest:
    port = {"port": probe.number(numbers)}
    return {
        **({"httpGet": {**port, "path": probe.path}} if probe.path else {"tcpSocket": port}),
        "periodSeconds": probe.period_s,
        "failureThreshold": probe.failure_threshold,
    }


def _literal(text: str) -> str:
    """The kubelet expands $(NAME) and turns $$ into $."""
    return text.replace("$", "$$")
