"""Gives a pod a user namespace with many real users, if the node is root and the pod is going to use them.

In all other pods, the one user is the node's own, whatever its id there. So that files can pass between both
kinds, one id of the namespace stands for the node's user too. Run as a program, this module enters such a
namespace as its root, and runs a command there.
"""

import ctypes
import os
import sys
from pathlib import Path

FIRST_ID, ID_COUNT = 1_800_000_000, 65536
USUAL_ID = 1000
NEW_USER_NAMESPACE = 0x10000000


def _contexts(pod_spec, *groups):
    containers = [each for group in groups for each in pod_spec.get(group, [])]
    return [pod_spec.get("securityContext", {}) | each.get("securityContext", {}) for each in containers]


def is_possible():
    mapped = int(Path("/proc/self/uid_map").read_text().split()[2])
    return os.geteuid() == 0 and mapped > FIRST_ID + ID_COUNT


def _becomes_a_user(pod_spec):
    """Return whether a container starts as root in another user's group, to become that user later."""
    contexts = _contexts(pod_spec, "containers")
    return any(each.get("runAsUser") == 0 and each.get("runAsGroup") for each in contexts)


def shared_id(pod_spec):
    """Return the id that stands for the node's user in the pod, or None if the pod gets only one real user.

    Besides a pod that becomes a user, one that is root only to work on stored files gets many.
    """
    works_on_files = all(
        each.get("runAsUser") == 0
        and not each.get("allowPrivilegeEscalation")
        and "SYS_ADMIN" not in each.get("capabilities", {}).get("add", [])
        for each in _contexts(pod_spec, "containers")
    )
    if pod_spec.get("hostUsers", True) or not (
        is_possible() and (works_on_files or _becomes_a_user(pod_spec))
    ):
        return None
    users = (each.get("runAsUser") for each in _contexts(pod_spec, "initContainers", "containers"))
    return next(filter(None, users), USUAL_ID)


def changes_user(pod_spec):
    """Return whether the pod has real users, and a container that is going to become one of them."""
    return bool(shared_id(pod_spec)) and _becomes_a_user(pod_spec)


def launcher(pod_spec):
    """Return the words that run a command as root of the pod's new namespace, or none if it needs none."""
    return [sys.executable, "-IS", __file__, str(shared)] if (shared := shared_id(pod_spec)) else []


def _enter(shared):
    """Move into a new user namespace, whose ids a child maps from outside, and become its root."""
    above = shared + 1
    ranges = f"0 {FIRST_ID} {shared}\n{shared} 0 1\n{above} {FIRST_ID + above} {ID_COUNT - above}\n"
    has_entered, tell_entered = os.pipe()
    if not (child := os.fork()):
        os.close(tell_entered)
        os.read(has_entered, 1)
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{os.getppid()}/{name}").write_text(ranges)
        os._exit(0)
    if ctypes.CDLL(None, use_errno=True).unshare(NEW_USER_NAMESPACE):
        sys.exit(os.strerror(ctypes.get_errno()))
    os.close(tell_entered)
    os.waitpid(child, 0)
    os.setgroups([])
    os.setgid(0)
    os.setuid(0)


if __name__ == "__main__":
    _enter(int(sys.argv[1]))
    os.execv(sys.argv[2], sys.argv[2:])
