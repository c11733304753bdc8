"""The steps that make a template's starting snapshot, and try its command out."""

from django.conf import settings
from django.db import transaction
from django.utils import timezone
from msgspec.structs import replace

from environments.builds import workshop
from environments.builds.outcomes import Done, Failed, Waiting, with_images
from environments.catalog.models import BUILT, Template
from environments.catalog.pods import IDLE, pod_spec
from environments.controller import guests
from environments.guest import bundle
from environments.pools.recipes import recipes
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import MAIN, PodSpec
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from kimo.core.db.state_machine import Columns

SETUP_ROLE = "setup"
# A command with no port to probe is ready as soon as it runs, even if it is about to exit.
STEADY_S = 2
# It goes into an annotation of each pod, and those have 256 KiB in all.
MAX_PASSWD_CHARACTERS = 16_000


def unpack(template: Template) -> Done:
    """Make the version's starting snapshot from its archive. Its `setup` then begins with those files."""
    if "snapshot" not in template.progress:
        _begin_snapshot(template, Snapshot.Origin.ARCHIVE, "Its template has an archive")
    return _await_snapshot(template)


def set_up(template: Template) -> Done:
    """Run the version's `setup`, and make its starting snapshot from the workspace that this leaves."""
    if "snapshot" not in template.progress:
        workshop.run(template, _setup_spec(template), template.definition.setup)
        _begin_snapshot(template, Snapshot.Origin.POD, "Its template's setup has run")
    return _await_snapshot(template)


@transaction.atomic
def _begin_snapshot(template: Template, origin: str, reason: str) -> None:
    snapshot = snapshots.begin(
        template,
        source_id=template.pk,
        tier=template.definition.tier,
        name=template.name,
        trigger=Snapshot.Trigger.TEMPLATE,
        origin=origin,
        reason=reason,
        actor="porter",
    )
    workshop.note(template, snapshot=snapshot.pk)


def _await_snapshot(template: Template) -> Done:
    snapshot = Snapshot.objects.get(pk=template.progress["snapshot"])
    if snapshot.is_transitional:
        raise Waiting("Its starting snapshot is being made")
    if snapshot.state != Snapshot.State.READY:
        raise Failed(f"Its starting snapshot cannot be made. {snapshot.reason}")
    return Done(f"Its starting snapshot is {snapshot.pk}", {"starting_snapshot_id": snapshot.pk})


def boot(template: Template) -> Done:
    spec, now = _boot_spec(template), timezone.now().timestamp()
    if "since" not in template.progress:
        workshop.note(template, since=now)
    try:
        if not (pod := workshop.running_pod(template, spec)).serving:
            raise Waiting(pod.explain())
    except Waiting as delay:
        if now - template.progress.get("since", now) <= settings.START_DEADLINE_S:
            raise
        for pod in workshop.pods_of(template.pk):
            workshop.keep_last_words(template, pod)
        raise Failed(f"It was not ready after {settings.START_DEADLINE_S:g} s. {delay}") from None
    if spec.allows_exec:
        guests.start(pod)
        return Done("It started, and takes commands", _read_passwd(template, pod))
    if not spec.probe:
        workshop.note(template, ready_at=template.progress.get("ready_at", now))
        if now - template.progress["ready_at"] < STEADY_S:
            raise Waiting("Its command runs")
    return Done("It started, and became ready", _read_passwd(template, pod))


def _read_passwd(template: Template, pod: Pod) -> Columns:
    """Return the columns that record the main image's /etc/passwd, if the pod can show it.

    A kubelet gives a pod's user no account, so later pods get a copy of the file with one added.
    """
    main = template.images.get(template.definition.image or BUILT)
    if settings.RUNTIME == "local" or not main:
        return {}
    read = current.workloads().execute(pod, ["cat", "/etc/passwd"], "")
    if not read.succeeded or "\0" in read.output or len(read.output) > MAX_PASSWD_CHARACTERS:
        return {}
    return with_images(
        [replace(each, passwd=read.output) if each == main else each for each in template.image_list]
    )


def _boot_spec(template: Template) -> PodSpec:
    """An instance's if it has something to run, so that it has a flag, and else a session's."""
    definition = template.definition
    has_command = definition.command or (definition.has_image and definition.ports)
    recipe = recipes["instance" if has_command else "session"]
    spec = recipe.pod_spec(template, workshop.ref(template, MAIN), recipe.secrets(template))
    private = tuple(replace(port, public=False) for port in spec.ports)
    restart = spec.restart and bool(spec.services)  # A command may exit until its database is up.
    return replace(spec, ports=private, restart=restart, grace_s=1, stored_at="")


def _setup_spec(template: Template) -> PodSpec:
    """Like a build, it may reach the internet, since it most often installs something."""
    spec = pod_spec(template, workshop.ref(template, SETUP_ROLE), None, {}, None)
    networks = (*settings.BUILD_NETWORKS, *(spec.egress if isinstance(spec.egress, tuple) else ()))
    idle = replace(spec, command=IDLE, ports=(), probe=None, services=(), restart=False, grace_s=1)
    return bundle.equip(replace(idle, egress=True, further_egress=networks))
