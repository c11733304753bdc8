"""The init container that makes the folders of a workspace at which volumes are mounted.

A container runtime would make them as root. The pod's user could then not write beside a volume, nor could a
helper pod remove the workspace.
"""

from environments.runtime.kubernetes import containers, users
from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.spec import WORKSPACE_FOLDER, PodSpec

# If the workspace is another user's, the folder is left to the container runtime.
MAKE_FOLDERS = """for folder; do
    if [ -L "$folder" ] || { [ -e "$folder" ] && [ ! -d "$folder" ]; }; then
        echo "A volume cannot be mounted, because $folder is not a folder" >&2
        exit 1
    fi
    mkdir -p "$folder" || true
done
"""


def making_containers(spec: PodSpec, helper_image: str) -> list[Manifest]:
    """Return the init container that makes the pod's mount points, or none if its workspace has none."""
    if not (folders := [f"{WORKSPACE_FOLDER}/{path}" for path in spec.workspace_mount_points]):
        return []
    command = ("sh", "-c", MAKE_FOLDERS, "sh", *folders)
    container = containers.base(spec, containers.MOUNT_POINTS, helper_image, command)
    container |= {"volumeMounts": [containers.workspace_mount(spec)]}
    container |= {"terminationMessagePolicy": "FallbackToLogsOnError"}
    return [containers.run_as(container, users.filling_account(spec))]
