"""The steps that run the template itself: its `setup`, and then its command, each in a pod of its own."""

from django.conf import settings
from django.db import transaction
from django.utils import timezone
from msgspec.structs import replace

from environments.builds import workshop
from environments.builds.outcomes import Done, Failed, Waiting
from environments.catalog import logs
from environments.catalog.models import Template
from environments.catalog.pods import IDLE, pod_spec
from environments.control import guests
from environments.control import pods as pod_steps
from environments.guest import kit
from environments.pools.recipes import recipes
from environments.runtime import current
from environments.runtime.spec import MAIN, PodSpec
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from kimo.core.machine import Columns

SETUP_ROLE = "setup"
# A command with no port to probe is ready as soon as it runs, even if it is about to exit.
STEADY_S = 2


def set_up(template: Template) -> Done:
    if not (snapshot := Snapshot.objects.filter(pk=template.progress.get("snapshot", "")).first()):
        workshop.run(template, _setup_spec(template), template.definition.setup)
        with transaction.atomic():
            source: Columns = {
                "source_id": template.pk,
                "tier": template.definition.tier,
                "name": template.name,
            }
            snapshot = snapshots.begin(
                template, reason="Its template's setup has run", actor="porter", **source
            )
            workshop.note(template, snapshot=snapshot.pk)
    if snapshot.passing:
        raise Waiting("Its starting snapshot is being made")
    if snapshot.state != Snapshot.State.READY:
        raise Failed(f"Its starting snapshot cannot be made. {snapshot.reason}")
    return Done(f"Its starting snapshot is {snapshot.pk}", {"starting_snapshot_id": snapshot.pk})


def boot(template: Template) -> Done:
    """As an instance if it has something to run, so that it has a flag, and else as a session."""
    definition, now = template.definition, timezone.now().timestamp()
    has_command = definition.command or (definition.has_image and definition.ports)
    recipe = recipes["instance" if has_command else "session"]
    spec = recipe.pod_spec(template, workshop.ref(template, MAIN), recipe.secrets(template))
    restart = spec.restart and bool(spec.services)  # A command may exit until its database is up.
    spec = replace(
        spec, ports=tuple(replace(port, public=False) for port in spec.ports), restart=restart, grace_s=1
    )
    if "since" not in template.progress:
        workshop.note(template, since=now)
    try:
        pod = workshop.running_pod(template, spec)
        if not pod.serving:
            raise Waiting(pod.explain())
    except Waiting as delay:
        if now - template.progress.get("since", now) > settings.START_DEADLINE_S:
            for pod in current.workloads().list(template.pk):
                logs.add_output(
                    template, pod_steps.tail(pod, pod_steps.LAST_LINES, pod_steps.LAST_CHARACTERS).encode()
                )
            raise Failed(f"It was not ready after {settings.START_DEADLINE_S:g} s. {delay}") from None
        raise
    if recipe.needs_guest:
        guests.start(pod)
        return Done("It started, and takes commands")
    if not spec.probe:
        workshop.note(template, ready_at=template.progress.get("ready_at", now))
        if now - template.progress["ready_at"] < STEADY_S:
            raise Waiting("Its command runs")
    return Done("It started, and became ready")


def _setup_spec(template: Template) -> PodSpec:
    """Like a build, it may reach the internet, since it most often installs something."""
    spec, own = (
        pod_spec(template, workshop.ref(template, SETUP_ROLE), None, {}, None),
        template.definition.egress,
    )
    reach = {
        "egress": True,
        "further_egress": (*settings.BUILD_NETWORKS, *(own if isinstance(own, tuple) else ())),
    }
    return kit.equip(
        replace(spec, command=IDLE, ports=(), probe=None, services=(), restart=False, grace_s=1, **reach)
    )
