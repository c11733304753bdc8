"""What to tell the operator of a machine that cannot run containers."""

import sys
from contextlib import suppress
from pathlib import Path

from environments.runtime.workloads import Isolation

# A kernel setting, its value where it forbids user namespaces, and the value that allows them.
SYSCTLS = (
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("user.max_user_namespaces", "0", "15000"),
)
CONTAINER_MARKERS = ("/.dockerenv", "/run/.containerenv")


def describe_missing_isolation(cause: object, *, is_optional: bool) -> Isolation:
    """Return the Isolation of a machine on which containers fail for that cause, with a suggested fix."""
    return Isolation(f"this machine cannot run containers ({cause})", _suggest_fix(), is_optional)


def _suggest_fix() -> str:
    """Return a sentence on how to make containers work on this system."""
    if sys.platform != "linux":
        return "Run Kimo in a Linux virtual machine, such as Lima's or WSL 2"
    for name, forbidding, allowing in SYSCTLS:
        with suppress(OSError):
            if Path("/proc/sys", *name.split(".")).read_text().strip() == forbidding:
                return f"Run `sudo sysctl -w {name}={allowing}`, keep that in /etc/sysctl.d, and restart Kimo"
    if any(Path(marker).exists() for marker in CONTAINER_MARKERS):
        return "Run Kimo outside a container, or in one that has --privileged and a volume for KIMO_HOME"
    return "Use Linux 5.14 or later with user namespaces, and keep KIMO_HOME on a local disk"
