"""The init containers that give a pod's user an account and its files, where a kubelet would not."""

from pathlib import Path

from environments.runtime.kubernetes import containers, users
from environments.runtime.kubernetes.containers import ACCOUNT, Manifest
from environments.runtime.spec import Mount, PodSpec

COPY_SHELL, COPY_PASSWD, CHOWN = (
    Path(__file__).with_name(f"{name}.sh").read_text() for name in ("copy_shell", "copy_passwd", "chown")
)
FOLDER = "/kimo/account"
PASSWD_COPY = f"{FOLDER}/passwd"
FOLDER_MOUNT = {"name": ACCOUNT, "mountPath": FOLDER}


def inspects_image(spec: PodSpec) -> bool:
    """Return whether the pod has to find out its image's accounts or user, which Kimo has not read."""
    is_user_needed = spec.needs_chown and users.main_account(spec) is None
    return is_user_needed or (containers.needs_account(spec) and not spec.image_passwd)


def inspecting_containers(spec: PodSpec, helper_image: str) -> list[Manifest]:
    """Return the init containers that copy the main image's /etc/passwd, as the main command's user.

    That image may have no shell, so the first brings the helper image's.
    """
    account = users.main_account(spec)
    copy_shell = containers.base(
        spec, containers.COPY_SHELL, helper_image, ("sh", "-c", COPY_SHELL, "sh", COPY_PASSWD)
    )
    command = (
        f"{FOLDER}/run",
        PASSWD_COPY,
        str(account[0] if account else ""),
        containers.account_home(spec),
    )
    env = {"LD_LIBRARY_PATH": FOLDER, "LD_PRELOAD": ""}
    copy_passwd = containers.base(spec, containers.COPY_PASSWD, spec.image, command, env)
    return [
        containers.run_as(each, user) | {"workingDir": FOLDER, "volumeMounts": [FOLDER_MOUNT]}
        for each, user in ((copy_shell, users.filling_account(spec)), (copy_passwd, account))
    ]


def chown_container(spec: PodSpec, helper_image: str) -> Manifest:
    """Return the init container that gives the workspace and the volume to the main command's user."""
    account, stored = users.main_account(spec), [mount for mount in spec.mounts if not mount.read_only]
    mounts = [containers.workspace_mount(spec)] if spec.scratch is not None else []
    mounts += map(containers.volume_mount, stored)
    state = Mount("STATE", spec.image_volumes)
    # A pod's only user also gets the VOLUME folders, which an image's other users may have filled.
    keeps_folders = any(containers.kept_folders(spec, program) for program in (spec.main, *spec.services))
    kept = [state.folder] if keeps_folders and not spec.own_users else []
    command = ("sh", "-c", CHOWN, "sh", *(mount["mountPath"] for mount in mounts), *kept)
    mounts += [containers.volume_mount(state)] if spec.image_volumes else []
    mounts += [] if account else [FOLDER_MOUNT | {"readOnly": True}]
    has_other_users = spec.own_users and any(
        each.user != spec.user or (each.user is None and each.image != spec.image) for each in spec.services
    )
    env = {
        "OWNER": "{}:{}".format(*account) if account else PASSWD_COPY,
        "TAKES_ALL": "" if spec.own_users else "1",
        "IS_SHARED": "1" if has_other_users else "",
        "IS_NEW": "1" if spec.fills_workspace else "",
        "MARK": f"{state.folder}/given-to-root" if spec.image_volumes else "",
    }
    container = containers.base(spec, containers.CHOWN, helper_image, command, env, users.FILE_CAPABILITIES)
    return containers.run_as(container, (0, 0)) | {"volumeMounts": mounts}
