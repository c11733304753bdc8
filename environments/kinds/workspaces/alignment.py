"""Creates and deletes an environment's pods, so that it has those which its row calls for."""

from collections.abc import Sequence

from environments.controller import helper_pods, pod_actions
from environments.kinds.workspaces import jobs, saving
from environments.kinds.workspaces.models import Environment, environments
from environments.kinds.workspaces.pods import environment_spec, file_server_spec
from environments.runs import guests
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import FILE_SERVER, MAIN, UPDATER, PodSpec
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from kimo.core.crypto import Unreadable
from kimo.core.errors import Invalid

State = Environment.State


def align_pods(
    environment: Environment, pods: Sequence[Pod], captures: Sequence[Snapshot], actor: str
) -> bool:
    """Delete and create pods. Returns whether there is nothing left to wait for.

    `captures` are its snapshots whose files have yet to be read.
    """
    app = next((pod for pod in pods if pod.ref.role == MAIN), None)
    has_app = _is_to_run(environment, app, is_read=bool(captures))
    is_app_kept = app is not None and has_app and app.ref == environment.ref and not app.terminating_since
    if app and not is_app_kept:
        pod_actions.delete(app)
    job = jobs.next_job(environment, pods, is_read=bool(captures))
    helper = helper_pods.run_only(job, [pod for pod in pods if pod.ref.role not in (MAIN, FILE_SERVER)])
    if job and helper.failed and not helper.pod:
        jobs.record_failure(environment, job.ref, helper, actor)
        return False
    is_updater = job is not None and job.ref.role == UPDATER
    server = _file_server(environment, is_read=bool(captures) and not (has_app or is_updater))
    file_server = guests.run_file_server(
        environment, server, [pod for pod in pods if pod.ref.role == FILE_SERVER]
    )
    for snapshot in captures:
        if app and has_app and app.is_running:
            snapshots.enqueue_reconcile(snapshot.pk)
        elif not app:
            snapshots.follow_helper(snapshot, helper if is_updater else file_server, actor)
    if has_app and not app and environment.state == State.STARTING and not _create_app(environment, actor):
        return False
    is_waiting = environment.needs_pod and not environment.pod_ip
    has_others = any(pod is not app for pod in pods) or (app and not is_app_kept)
    if is_waiting or job or server or captures or has_others or jobs.has_leftovers(environment):
        return False
    _release_helpers(environment)
    return True


def _is_to_run(environment: Environment, app: Pod | None, *, is_read: bool) -> bool:
    """Return whether its app is to have a pod. One that cannot be frozen makes way for a capture."""
    if not (environment.needs_pod and environment.revision) or environment.is_held_for_update:
        return False
    is_steady = app is not None and app.ref == environment.ref and not (app.in_trouble or app.gone)
    return not is_read or environment.state == State.ACTIVE or is_steady


def _file_server(environment: Environment, *, is_read: bool) -> PodSpec | None:
    is_called = environment.is_file_server_wanted and environment.may_use_file_server
    return file_server_spec(environment) if environment.revision and (is_called or is_read) else None


def _release_helpers(environment: Environment) -> None:
    """Remove the policy and secrets of each helper that has lost its pod, or never got one."""
    if pod_actions.release_helpers(environment.pk):
        # Another reconcile may have made a helper meanwhile, which needs those.
        latest = environments().get(pk=environment.pk)
        is_read = bool(saving.awaiting_capture(latest)) and latest.state != State.ACTIVE
        for job in (jobs.next_job(latest, [], is_read=is_read), _file_server(latest, is_read=is_read)):
            if job:
                current.workloads().create(job)


def _create_app(environment: Environment, actor: str) -> bool:
    """Create the app's pod, or fail the environment. Returns whether it was created."""
    try:
        current.workloads().create(environment_spec(environment))
    except (Invalid, Unreadable) as refusal:
        environment.transition_to(
            Environment.fail, reason=f"The pod cannot be made: {refusal.message}", actor=actor
        )
        return False
    latest = environments().get(pk=environment.pk)
    if latest.generation != environment.generation and _is_to_run(latest, None, is_read=False):
        # This call came late, and may have put back an old policy or old secrets.
        return _create_app(latest, actor)
    return True
