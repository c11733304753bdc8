"""The packages that the sandboxes of the code interpreter's template share.

A helper pod installs them once, beside the guest's bundles, which every sandbox mounts read-only. Only the
operator chooses them, and any sandbox that finds them missing has them installed, so there is no record.
"""

import asyncio
import hashlib
import json

from django.conf import settings

from environments.catalog.definition import Definition
from environments.catalog.lifecycle import SHARED_PACKAGES
from environments.controller import guests, helper_pods, pod_actions
from environments.guest import bundle
from environments.guest.channel import sanitize
from environments.interpreter.calls import read_sources
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import Limits, Mount, Owner, PodRef, PodSpec
from environments.runtime.storage import GUEST_BUNDLES
from kimo.core.errors import KimoError, NotFound
from kimo.core.models import installation_label

INSTALLER_LIMITS = Limits(cpu=1, memory_mib=1024, disk_mib=2048)
RUN_INSTALLER = (
    "import os, sys; files = os.environ['FILES']; exec(open(files + '/install.py').read()); "
    "install_shared(Path(os.environ['BUNDLES'], FOLDER), sys.argv[1], Path(files, 'requirements.txt'))"
)


def wanted_by(definition: Definition) -> list[str]:
    """Return the shared packages if the template uses them, and otherwise none."""
    is_on_path = SHARED_PACKAGES in definition.env.get("PYTHONPATH", "").split(":")
    return list(settings.INTERPRETER_PACKAGES) if is_on_path and not definition.image else []


def require(definition: Definition, pod: Pod, contact: guests.Contact) -> None:
    """Return if the pod has the shared packages that its template wants, and otherwise have them installed.

    Raises GuestNotReady while that is under way, and GuestFailed if it fails.
    """
    if not wanted_by(definition) or pod.allows_debugging:  # Such a pod has no shared volume.
        return
    try:
        guest = guests.get_client(pod.ref, contact).with_timeout(guests.PROBE_TIMEOUT_S)
        asyncio.run(guest.inspect(f"{SHARED_PACKAGES}/{_version()}"))
    except NotFound:
        raise _run_installer() from None
    except KimoError:
        raise guests.GuestNotReady(guests.NO_ANSWER) from None


def installer_pod_spec() -> PodSpec:
    """Return the spec of the helper pod that installs the packages, with the default image's Python."""
    requirements = "\n".join([settings.INTERPRETER_PIP_OPTIONS, *settings.INTERPRETER_PACKAGES])
    # As an installer of the guest's kind, it runs as the bundles' owner, and is deleted once it succeeds.
    owner = Owner(bundle.KIND, f"{bundle.KIND}-{installation_label()}-{_version()}", "")
    return PodSpec(
        ref=PodRef(owner, "pack"),
        image=settings.DEFAULT_IMAGE,
        command=("python3", "-I", "-c", RUN_INSTALLER, _version()),
        limits=INSTALLER_LIMITS,
        env={"HOME": "/tmp"},
        mounts=(Mount("BUNDLES", GUEST_BUNDLES),),
        files={
            "install.py": read_sources()["install.py"].encode(),
            "requirements.txt": requirements.encode(),
        },
        egress=True,
        extra_egress=tuple(settings.BUILD_NETWORKS),
        is_helper=True,
        restart=False,
        grace_s=1,
    )


def _run_installer() -> guests.GuestNotReady | guests.GuestFailed:
    """Run the helper pod that installs the packages, and return the error to raise meanwhile."""
    job = installer_pod_spec()
    helper = helper_pods.run(job, current.workloads().list(job.ref.owner.id))
    if helper.failed:
        return guests.GuestFailed(
            f"KIMO_INTERPRETER_PACKAGES cannot be installed. {sanitize(helper.message)}"
        )
    if helper.pod and helper.succeeded:
        pod_actions.delete_and_release(helper.pod)
    problem = f". {helper.reason}" if helper.is_blocked else ""
    return guests.GuestNotReady(f"The code interpreter's packages are being installed, once{problem}")


def _version() -> str:
    """Return the name of the packages' folder. It changes with the guest, so an upgrade renews them."""
    programs = [read_sources()["install.py"], bundle.start_command(settings.GUEST_IMAGE)]
    inputs = [settings.DEFAULT_IMAGE, settings.INTERPRETER_PACKAGES, *programs]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:12]
