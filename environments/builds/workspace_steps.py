"""The build steps that make a template's starting snapshot, and check that its command starts."""

import re
from functools import partial

from django.conf import settings
from django.db import transaction
from django.utils import timezone
from msgspec.structs import replace

from environments.builds import step_pods
from environments.builds.outcomes import StepFailed, StepResult, StepWaiting, image_columns
from environments.catalog import contexts
from environments.catalog.models import Template
from environments.catalog.pods import IDLE_COMMAND, pod_spec
from environments.controller import guests, ready_files
from environments.guest import bundle
from environments.guest.client import Guest, Location
from environments.guest.program.wire import ANYWHERE
from environments.pools.kinds import pooled_kinds
from environments.runtime import current, egress
from environments.runtime.pod import Pod
from environments.runtime.spec import MAIN, PodSpec
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from kimo.core.db.state_machine import Columns

SETUP_ROLE = "setup"
CONTEXT_FILE = "/tmp/kimo-context.tar"
# A command with no port to probe must run this long, since it counts as ready even if it is about to exit.
MIN_UPTIME_S = 2
# How long the runtime may need to report that a pod's command has exited.
STATUS_LAG_S = 10
# The file goes into an annotation of each pod, and a pod's annotations are limited to 256 KiB in all.
MAX_PASSWD_CHARACTERS = 16_000


def unpack(template: Template) -> StepResult:
    """Run the `unpack` step: make the starting snapshot from the version's archive, before any `setup`."""
    if "snapshot" not in template.progress:
        _begin_snapshot(template, Snapshot.Origin.ARCHIVE, "Its template has an archive")
    return _snapshot_result(template)


def set_up(template: Template) -> StepResult:
    """Run the `setup` step: run that command in a pod, and make the starting snapshot from its workspace."""
    if "snapshot" not in template.progress:
        prepare = partial(_send_context, template)
        step_pods.run_command(template, _setup_spec(template), template.definition.setup, prepare)
        _begin_snapshot(template, Snapshot.Origin.POD, "Its template's setup has run")
    return _snapshot_result(template)


@transaction.atomic
def _begin_snapshot(template: Template, origin: str, reason: str) -> None:
    """Begin the version's starting snapshot, and save its id in the step's progress."""
    snapshot = snapshots.create(
        template,
        source_id=template.pk,
        tier=template.definition.tier,
        name=template.name,
        trigger=Snapshot.Trigger.TEMPLATE,
        origin=origin,
        reason=reason,
        actor="porter",
    )
    step_pods.save_progress(template, snapshot=snapshot.pk)


def _snapshot_result(template: Template) -> StepResult:
    """Return the step's result if its snapshot is ready. Raises StepWaiting before that, or `StepFailed`."""
    snapshot = Snapshot.objects.get(pk=template.progress["snapshot"])
    if snapshot.is_transitional:
        raise StepWaiting("Its starting snapshot is being made")
    if snapshot.state != Snapshot.State.READY:
        raise StepFailed(f"Its starting snapshot cannot be made. {snapshot.reason}")
    return StepResult(f"Its starting snapshot is {snapshot.pk}", {"starting_snapshot_id": snapshot.pk})


def boot(template: Template) -> StepResult:
    """Run the `boot` step: start the version once in a pod, and pass when that is ready.

    Raises StepWaiting until then, and `StepFailed` if the pod crashes or misses the start deadline.
    """
    spec, now = _boot_spec(template), timezone.now().timestamp()
    if "since" not in template.progress:
        step_pods.save_progress(template, since=now)
    try:
        if not (pod := step_pods.ensure_running_pod(template, spec)).serving:
            raise StepWaiting(pod.describe_status())
        if ready_file := template.definition.ready_file:
            _check_ready_file(template, pod, ready_file)
    except (StepWaiting, guests.GuestNotReady) as wait:
        if now - template.progress.get("since", now) <= settings.START_DEADLINE_S:
            raise
        for pod in step_pods.list_pods(template.pk):
            step_pods.save_last_log_lines(template, pod)
        raise StepFailed(f"It was not ready after {settings.START_DEADLINE_S:g} s. {wait}") from None
    if spec.allows_exec:
        guests.start(pod)
        return StepResult("It started, and accepts commands", _read_passwd(template, pod))
    if not spec.probe:
        step_pods.save_progress(template, ready_at=template.progress.get("ready_at", now))
        if now - template.progress["ready_at"] < MIN_UPTIME_S:
            raise StepWaiting("Its command is running")
    return StepResult("It started, and became ready", _read_passwd(template, pod))


def _check_ready_file(template: Template, pod: Pod, ready_file: str) -> None:
    """Raise as `start_guest_and_check` does, but wait a moment before blaming the guest.

    The command may just have exited, and then the pod's status will soon say why.
    """
    try:
        ready_files.start_guest_and_check(pod, ready_file)
    except guests.GuestFailed as failure:
        now = timezone.now().timestamp()
        step_pods.save_progress(template, guest_failed_at=template.progress.get("guest_failed_at", now))
        if now - template.progress["guest_failed_at"] > STATUS_LAG_S:
            raise
        raise StepWaiting(failure.message) from None


def _read_passwd(template: Template, pod: Pod) -> Columns:
    """Return the columns that record the main image's /etc/passwd and user, if the pod can show them.

    Later pods on Kubernetes then need no init containers to find them out.
    """
    main = template.main_image
    if settings.RUNTIME == "local" or not main:
        return {}
    result = current.workloads().execute(pod, ["cat", "/etc/passwd"], "")
    is_usable = result.succeeded and "\0" not in result.output and len(result.output) <= MAX_PASSWD_CHARACTERS
    read = replace(
        main, passwd=result.output if is_usable else "", account=_read_image_account(template, pod)
    )
    return image_columns([read if each == main else each for each in template.image_list])


def _read_image_account(template: Template, pod: Pod) -> tuple[int, int] | None:
    """Return the user and group ids of the pod's main container, or None unless its image chose them."""
    if template.definition.user is not None or not current.cluster_features().user_namespaces:
        return None
    status = current.workloads().execute(pod, ["cat", "/proc/self/status"], "").output
    found = re.search(r"^Uid:\s+(\d{1,9})\s.*\nGid:\s+(\d{1,9})\s", status, re.MULTILINE)
    return (int(found[1]), int(found[2])) if found else None


def _boot_spec(template: Template) -> PodSpec:
    """Return the boot check's pod spec: an instance's, with a flag, if there is a command, or a session's."""
    definition = template.definition
    has_command = definition.command or (definition.has_image and definition.ports)
    is_for_sessions = definition.ready_file or definition.workspace_alias or not has_command
    pooled = pooled_kinds["session" if is_for_sessions else "instance"]
    spec = pooled.pod_spec(template, step_pods.pod_ref(template, MAIN), pooled.secrets(template))
    private_ports = tuple(replace(port, public=False) for port in spec.ports)
    restart = spec.restart and bool(spec.services)  # A command may exit until its database is up.
    return replace(spec, ports=private_ports, restart=restart, grace_s=1, store_path="")


def _send_context(template: Template, guest: Guest) -> None:
    """Upload the version's context to the setup's pod, unless it was for a Containerfile."""
    definition = template.definition
    if definition.context and not definition.containerfile:
        content = contexts.read_chunks(template.organization_id, definition.context)
        step_pods.put_file(guest, Location(ANYWHERE, CONTEXT_FILE), content)


def _with_files_of(spec: PodSpec, source: Template | None) -> PodSpec:
    """Return the spec with the workspace that `source` begins with. Raises StepWaiting while that builds."""
    if source is None or source.state == Template.State.FAILED:
        raise StepFailed(f"The version that it starts from has failed. {source.reason if source else ''}")
    if source.state == Template.State.BUILDING:
        raise StepWaiting(f"It waits for {source}, which is building")
    if source.starting_snapshot_id:
        return bundle.add_restore_receiver(spec, source.starting_snapshot_id)
    return replace(spec, scratch=source.definition.files)


def _setup_spec(template: Template) -> PodSpec:
    """Return the spec of an idle pod for `setup`. It has egress, since a setup usually installs packages."""
    definition = template.definition
    env = {"CONTEXT": CONTEXT_FILE} if definition.context and not definition.containerfile else {}
    spec = pod_spec(template, step_pods.pod_ref(template, SETUP_ROLE), None, env, None)
    if definition.setup_from:
        spec = _with_files_of(spec, Template.objects.filter(pk=definition.setup_from).first())
    if not definition.has_image:  # Otherwise the setup sees the image's own folder, and can copy from it.
        spec = replace(spec, scratch_alias=definition.workspace_alias or "")
    own = egress.parse(spec.egress)
    allowed = egress.from_entries([egress.ANYWHERE, *own.names])
    idle = replace(spec, command=IDLE_COMMAND, ports=(), probe=None, services=(), restart=False, grace_s=1)
    return bundle.add_guest(
        replace(idle, egress=allowed, extra_egress=(*settings.BUILD_NETWORKS, *own.networks))
    )
