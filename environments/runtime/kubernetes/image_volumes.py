"""The init containers that find the VOLUME folders of an environment's images, and fill their copies."""

import re
from pathlib import Path

from environments.runtime import layouts
from environments.runtime.kubernetes import accounts, containers, users
from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.spec import Mount, PodSpec, ProgramSpec

COPY_TOOLS, CHECK_VOLUMES, COPY_VOLUMES = (
    Path(__file__).with_name(f"{name}.sh").read_text()
    for name in ("copy_tools", "check_volumes", "copy_volumes")
)
UNKNOWN_VOLUMES_CODE = 78
FOLDER = "/kimo/tools"
FOLDER_MOUNT = {"name": containers.TOOLS, "mountPath": FOLDER}


def programs_to_prepare(spec: PodSpec) -> list[ProgramSpec]:
    """Return the programs that have folders to keep, or whose images may have some that are not known."""
    return [
        program
        for program in (spec.main, *spec.services)
        if (known := spec.volume_folders.get(program.name))
        and (not known.is_complete or containers.kept_folders(spec, program))
    ]


def read_unknown_volumes(container: str, last_exit: Manifest) -> dict[str, tuple[str, ...]]:
    """Return the folders that the named container reported at that exit, by its program's name, if any."""
    kind, _, program = container.partition("-")
    if kind != containers.COPY_VOLUMES or last_exit.get("exitCode") != UNKNOWN_VOLUMES_CODE:
        return {}
    escaped = last_exit.get("message", "").split(" ")
    folders = layouts.clean_volumes(
        re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), each) for each in escaped
    )
    return {program: folders} if folders else {}


def copying_containers(spec: PodSpec, helper_image: str) -> list[Manifest]:
    """Return one init container for each of `programs_to_prepare`, which may be none.

    An image may have neither a shell nor cp, so a container before them brings the helper image's.
    """
    if not (programs := programs_to_prepare(spec)):
        return []
    command = ("sh", "-c", accounts.COPY_SHELL + COPY_TOOLS, "sh", CHECK_VOLUMES + COPY_VOLUMES)
    copy_tools = containers.base(spec, containers.COPY_TOOLS, helper_image, command)
    copy_tools |= {"workingDir": FOLDER, "volumeMounts": [FOLDER_MOUNT]}
    return [
        containers.run_as(copy_tools, users.filling_account(spec)),
        *(_copying_container(spec, program) for program in programs),
    ]


def _copying_container(spec: PodSpec, program: ProgramSpec) -> Manifest:
    """Return the container that copies a program's folders. If it can be root, files keep their owners."""
    store, command = Mount("KIMO_VOLUMES", spec.image_volumes), [f"{FOLDER}/run"]
    for folder, copy in containers.kept_folders(spec, program).items():
        command += [folder, f"{store.folder}/{copy}"]
    name = f"{containers.COPY_VOLUMES}-{program.name}" if program.name else containers.COPY_VOLUMES
    env = {"LD_LIBRARY_PATH": FOLDER, "LD_PRELOAD": "", "LC_ALL": "C"}
    if not (known := spec.volume_folders[program.name]).is_complete:
        escaped = (path.replace("\\", r"\134").replace(" ", r"\040") for path in known.paths)
        env |= {"KNOWN_FOLDERS": f" {' '.join(escaped)} ", "UNKNOWN_CODE": str(UNKNOWN_VOLUMES_CODE)}
    capabilities = users.FILE_CAPABILITIES if spec.own_users else ()
    container = containers.base(spec, name, program.image, command, env, capabilities)
    return containers.run_as(container, (0, 0) if spec.own_users else users.main_account(spec)) | {
        "workingDir": FOLDER,
        "volumeMounts": [FOLDER_MOUNT, containers.volume_mount(store)],
    }
