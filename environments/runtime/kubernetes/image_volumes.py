"""The init containers that fill an environment's VOLUME folders from its images, at their first start."""

from pathlib import Path

from environments.runtime.kubernetes import accounts, containers, users
from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.spec import Mount, PodSpec, ProgramSpec

COPY_TOOLS, COPY_VOLUMES = (
    Path(__file__).with_name(f"{name}.sh").read_text() for name in ("copy_tools", "copy_volumes")
)
FOLDER = "/kimo/tools"
FOLDER_MOUNT = {"name": containers.TOOLS, "mountPath": FOLDER}


def copying_containers(spec: PodSpec, helper_image: str) -> list[Manifest]:
    """Return one init container for each program with folders to keep, or none if the pod has no such one.

    An image may have neither a shell nor cp, so a container before them brings the helper image's.
    """
    if not (programs := containers.programs_with_kept_folders(spec)):
        return []
    command = ("sh", "-c", accounts.COPY_SHELL + COPY_TOOLS, "sh", COPY_VOLUMES)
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
    capabilities = users.FILE_CAPABILITIES if spec.own_users else ()
    container = containers.base(spec, name, program.image, command, env, capabilities)
    return containers.run_as(container, (0, 0) if spec.own_users else users.main_account(spec)) | {
        "workingDir": FOLDER,
        "volumeMounts": [FOLDER_MOUNT, containers.volume_mount(store)],
    }
