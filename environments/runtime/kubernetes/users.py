"""Decides which users a pod may run as, from what its cluster can do."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from environments.runtime.spec import USER_ID, WORKSPACE_VARIABLE, PodSpec
from environments.runtime.storage import CREATING_ROLES
from environments.runtime.workloads import RuntimeUnavailable

if TYPE_CHECKING:  # The meter imports this module, and has no database.
    from environments.runtime.features import ClusterFeatures

# With these, root reads and removes any user's files, and becomes their owner to write beside them.
FILE_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "SETGID", "SETUID")
SHELLS = ("sh", "/bin/sh", "bash", "/bin/bash")


def allows_own_users(features: "ClusterFeatures") -> bool:
    """Return whether pods may have users of their own. Raises RuntimeUnavailable until that is known."""
    if features.user_namespaces is None:
        raise RuntimeUnavailable("Kimo is still testing whether the cluster has user namespaces.")
    return features.user_namespaces


def adapt(spec: PodSpec, features: "ClusterFeatures") -> PodSpec:
    """Return the spec with `own_users` and `needs_chown` decided, and with root as a helper's user if needed.

    Files of any user may exist once a cluster has had user namespaces. If it loses them, Kimo's own
    containers therefore stay root, and give those files to the one user that a workload then has.
    """
    spec = replace(spec, own_users=allows_own_users(features))
    if not (spec.own_users or features.had_user_namespaces):
        return replace(spec, needs_chown=False)
    if not spec.is_helper:
        return replace(spec, needs_chown=_needs_chown(spec))
    if spec.ref.role in CREATING_ROLES:
        return replace(spec, user=USER_ID)
    return replace(spec, user=0, capabilities=FILE_CAPABILITIES)


def main_account(spec: PodSpec) -> tuple[int, int] | None:
    """Return the user and group ids of the pod's main command, or None if only its image knows them."""
    if spec.user is None and spec.own_users:
        return spec.image_account
    user = USER_ID if spec.user is None else spec.user
    return user, user


def filling_account(spec: PodSpec) -> tuple[int, int]:
    """Return the ids with which init containers fill the workspace: the main command's, if known."""
    return main_account(spec) or (USER_ID, USER_ID)


def declared_user(spec: PodSpec) -> str:
    """Return DEFAULT_USER_VARIABLE for the pod's containers that start as root, or "" if none may.

    An exec cannot choose its user, so the main container itself must start as root, and change to the user
    in a shell. Kimo must know that user and the command. An image that has shown its accounts has a shell.
    """
    if not (spec.switches_users and spec.own_users and (account := main_account(spec))):
        return ""
    has_shell = spec.command and (spec.command[0] in SHELLS or spec.image_passwd)
    # The last is the pod's fsGroup.
    return f"{account[0]}:{account[1]}:{USER_ID}" if has_shell or account[0] == 0 else ""


def _needs_chown(spec: PodSpec) -> bool:
    """Return whether the pod may find files that are not its user's. A check costs each start a container."""
    account = main_account(spec)
    if spec.needs_chown or any(mount.volume for mount in spec.mounts):
        return True
    if any(mount.variable == WORKSPACE_VARIABLE for mount in spec.mounts):
        return not spec.own_users or account != (USER_ID, USER_ID)
    return account is None and spec.fills_workspace
