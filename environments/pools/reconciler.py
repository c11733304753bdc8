"""Starts a spare, checks it while it waits, and removes it once it is dropped.

A spare may be claimed while this runs. So its main pod is deleted only in the state DROPPED, which a
claimed spare can never reach.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from django.db.models import F
from django.utils import timezone
from msgspec.structs import replace

from environments.catalog import image_volumes
from environments.catalog.pods import seed_pod_spec
from environments.controller import guests, helper_pods, pod_actions, ready_files
from environments.interpreter import packages
from environments.nodes.models import is_closed
from environments.pools.kinds import pooled_kinds
from environments.pools.models import Pool, Spare, run_id
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import MAIN, PodRef, PodSpec
from environments.runtime.workloads import NeedsOperator
from environments.snapshots import lifecycle as snapshots
from environments.workloads import pod_addresses
from kimo.core.crypto import SecretUnreadable
from kimo.core.errors import Invalid
from kimo.core.scheduling import deadlines
from kimo.core.scheduling.backoff import Backoff
from projects.models import IsolationRequired, lacks_isolation

BACKOFF = Backoff.exponential(5, 300)
STABLE_AFTER = timedelta(seconds=60)
State = Spare.State

log = logging.getLogger(__name__)


class SpareStartFailed(Exception):
    """The spare will not become ready. The message is shown as the pool's problem."""


def reconcile(spare_id: str, actor: str) -> bool:
    """Start, check or remove the spare. Returns False if there is none with this id."""
    if spare := Spare.objects.in_bulk([spare_id]).get(spare_id):
        _reconcile_spare(spare)
    return spare is not None


def _reconcile_spare(spare: Spare) -> None:
    """Start, check or remove the spare according to its state, and set when it is next due."""
    pods = current.workloads().list(spare.pk)
    for pod in pods:
        if pod.ref.role == MAIN and pod.ip and not pod.ended_or_terminating:
            pod_addresses.clear_stale_routes(pod)
    if spare.state != State.DROPPED and any(is_closed(pod.node) for pod in pods if pod.ref.role == MAIN):
        spare.update_if_current(state=State.DROPPED)
    if spare.state != State.DROPPED and lacks_isolation(spare.pool.template.organization_id):
        _drop_and_back_off(spare, IsolationRequired().message.rstrip("."))
    if spare.state == State.WARMING:
        snapshots.enqueue_restores(pods)
        try:
            _warm(spare, pods)
        except (SpareStartFailed, NeedsOperator, Invalid, SecretUnreadable, guests.GuestFailed) as error:
            _drop_and_back_off(spare, str(error))
    elif spare.state == State.READY:
        _check_ready(spare, pods)
    if spare.state == State.DROPPED and _tear_down(spare, pods):
        Spare.objects.filter(pk=spare.pk).delete()
        return
    seed_ref = PodRef(spare.ref.owner, "seed")
    helpers = [pod for pod in pods if pod.ref.role == seed_ref.role and spare.is_seeded]
    pod_actions.delete_and_release(*helpers)
    is_settled = spare.state == State.READY and not (helpers or spare.pool.failures)
    if is_settled and spare.is_seeded:
        # A seed pod that was lost has left its policy behind. Only that one is released, since the spare
        # may have been claimed meanwhile, and its workload may have helper pods of its own.
        current.workloads().release(seed_ref)
    awaits_guest = spare.state == State.WARMING and any(pod.serving for pod in pods)
    after = guests.RETRY_AFTER if awaits_guest else deadlines.REQUEUE_AFTER
    deadlines.reschedule(spare, is_settled=is_settled, after=after)


def _warm(spare: Spare, pods: Sequence[Pod]) -> None:
    """Seed the spare's workspace, create its pod, or mark it ready, whichever is next.

    Raises SpareStartFailed if the pod cannot start, keeps crashing, or misses the start deadline.
    """
    pooled, runtime, template = pooled_kinds[spare.pool.kind], current.workloads(), spare.pool.template
    pod = next((pod for pod in pods if pod.ref.role == MAIN and not pod.terminating_since), None)
    spec = pooled.pod_spec(template, spare.ref, spare.secret_env)
    lacks_ports = pooled.is_deployed and any(port.public for port in spec.ports) and not spare.public_ports
    if pod and pod.serving and not lacks_ports:
        with suppress(guests.GuestNotReady):
            ready_file = template.definition.ready_file
            contact = ready_files.start_guest_and_check(pod, ready_file) if pooled.needs_guest else None
            if contact:
                packages.require(template.definition, pod, contact)
            spare.update_if_current(
                state=State.READY, run=run_id(pod), guest_contact=contact, ready_at=timezone.now()
            )
            return
    if pod and pod.unknown_volumes:
        # Without a back-off, an image that reports the same folders each time would make spares forever.
        if not image_volumes.record_found(template, pod.unknown_volumes):
            raise SpareStartFailed("It was made before its image's VOLUME folders were known")
        spare.update_if_current(state=State.DROPPED)
        return
    age = timezone.now() - spare.created_at
    # The age includes the image pull, so it proves a crash loop only together with several restarts.
    keeps_crashing = pod and pod.crash_looping and pod.restarts >= 3 and age > pod_actions.CRASH_LOOP_LIMIT
    if pod and (pod.cannot_start or pod.ended or keeps_crashing):
        raise SpareStartFailed(pod.describe_status())
    if age > pod_actions.start_timeout():
        cause = pod.describe_status() if pod else "It got no pod"
        raise SpareStartFailed(f"It did not become ready in time. {cause}")
    if pod and not lacks_ports:
        return
    if pooled.is_deployed:
        spare.update_if_current(public_ports=runtime.deploy(spec))
    elif not pooled.needs_seed or spare.is_seeded or _seed(spare, pods):
        runtime.create(spec)


def _check_ready(spare: Spare, pods: Sequence[Pod]) -> None:
    """Drop a ready spare whose pod is lost, restarted or outdated. A stable one resets the failures."""
    is_stable = spare.ready_at and timezone.now() - spare.ready_at > STABLE_AFTER
    if serving := next(filter(spare.is_served_by, pods), None):
        if pooled_kinds[spare.pool.kind].is_outdated(serving):
            spare.update_if_current(state=State.DROPPED)
        elif is_stable and spare.pool.failures:
            Pool.objects.filter(pk=spare.pool_id).update(failures=0, problem="")
    elif not is_stable and (
        pod := next((p for p in pods if p.uid in spare.run and not p.ended_or_terminating), None)
    ):
        _drop_and_back_off(spare, f"It did not stay up. {replace(pod, ready=False).describe_status()}")
    else:
        spare.update_if_current(state=State.DROPPED)


def _seed(spare: Spare, pods: Sequence[Pod]) -> bool:
    """Run the helper pod that seeds the workspace, and return whether it is done. Raises SpareStartFailed."""
    helper = helper_pods.run(seed_pod_spec(spare.pool.template, spare.ref.owner), pods)
    if helper.failed:
        raise SpareStartFailed(f"Its workspace cannot be made. {helper.reason}")
    return helper.succeeded and spare.update_if_current(is_seeded=True)


def _drop_and_back_off(spare: Spare, problem: str) -> None:
    """Drop the spare, record the problem on its pool, and postpone the pool's next refill."""
    if spare.update_if_current(state=State.DROPPED):
        delay = BACKOFF.delay(spare.pool.failures)
        # Spares that were started together count as one failure.
        Pool.objects.filter(pk=spare.pool_id, backoff_until__lte=spare.created_at).update(
            failures=F("failures") + 1, problem=problem, backoff_until=timezone.now() + delay
        )


def _tear_down(spare: Spare, pods: Sequence[Pod]) -> bool:
    """Take the next step in removing a dropped spare's pods and workspace, and return whether all is gone."""
    pooled = pooled_kinds[spare.pool.kind]
    if pooled.is_deployed:
        return pod_actions.undeploy(spare.ref, pods)
    if pooled.removal and not spare.is_wiped:
        others = [pod for pod in pods if pod.ref.role != "remove"]
        pod_actions.delete_and_release(*others)
        if not others:
            _wipe(spare, pooled.removal(spare.pool.template, spare.ref.owner), pods)
        if not spare.is_wiped:
            return False
    if pooled.removal and not pods:
        pod_actions.release_helpers(spare.pk)
    return pod_actions.tear_down(spare.ref, pods)


def _wipe(spare: Spare, job: PodSpec, pods: Sequence[Pod]) -> None:
    """Run the helper pod that removes the spare's workspace, and set `is_wiped` once it has succeeded."""
    if (helper := helper_pods.run(job, pods)).succeeded:
        spare.update_if_current(is_wiped=True)
    elif helper.failed:
        log.warning("Cannot remove the files of %s: %s", spare.pk, helper.message)
