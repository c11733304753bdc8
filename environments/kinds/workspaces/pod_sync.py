"""Creates and deletes an environment's pods to match its row."""

from collections.abc import Sequence

from environments.controller import helper_pods, pod_actions
from environments.kinds.workspaces import jobs, snapshotting
from environments.kinds.workspaces.models import Environment, environments
from environments.kinds.workspaces.pods import environment_spec, file_server_spec
from environments.runs import guest_requests
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import FILE_SERVER, MAIN, UPDATER, PodSpec
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from kimo.core.crypto import SecretUnreadable
from kimo.core.errors import Invalid

State = Environment.State


def sync_pods(environment: Environment, pods: Sequence[Pod], captures: list[Snapshot], actor: str) -> bool:
    """Create and delete the environment's app and helper pods, and return whether nothing is left to do.

    `captures` are its snapshots whose files have yet to be read. Each is queued once a pod can serve it.
    """
    app = next((pod for pod in pods if pod.ref.role == MAIN), None)
    has_capture = bool(captures)
    should_run = _should_run_app(environment, app, has_capture)
    is_app_kept = app is not None and should_run and app.ref == environment.ref and not app.terminating_since
    if app and not is_app_kept:
        pod_actions.delete(app)
    job = jobs.next_job(environment, pods, has_capture=has_capture)
    helper = helper_pods.run_only(job, [pod for pod in pods if pod.ref.role not in (MAIN, FILE_SERVER)])
    if job and helper.failed and not helper.pod:
        jobs.record_failure(environment, job.ref, helper, actor)
        return False
    is_updater = job is not None and job.ref.role == UPDATER
    server_spec = _needed_file_server(environment, has_capture and not (should_run or is_updater))
    server_pods = [pod for pod in pods if pod.ref.role == FILE_SERVER]
    file_server = guest_requests.run_file_server(environment, server_spec, server_pods)
    for snapshot in captures:
        if app and should_run and app.is_running:
            snapshots.enqueue_reconcile(snapshot.pk)
        elif not app:
            snapshots.apply_helper_result(snapshot, helper if is_updater else file_server, actor)
    if should_run and not app and environment.state == State.STARTING and not _create_app(environment, actor):
        return False
    awaits_route = environment.needs_pod and not environment.pod_ip
    has_others = any(pod is not app for pod in pods) or (app and not is_app_kept)
    if awaits_route or job or server_spec or captures or has_others or jobs.needs_cleanup(environment):
        return False
    _release_helpers(environment)
    return True


def _should_run_app(environment: Environment, app: Pod | None, has_capture: bool) -> bool:
    """Return whether the app should have a pod now.

    While a snapshot awaits capture, a starting app without a healthy pod to freeze makes way for a helper.
    """
    if not (environment.needs_pod and environment.revision) or environment.is_blocked_by_update:
        return False
    is_healthy = (
        app is not None and app.ref == environment.ref and not (app.has_problem or app.ended_or_terminating)
    )
    return not has_capture or environment.state == State.ACTIVE or is_healthy


def _needed_file_server(environment: Environment, for_capture: bool) -> PodSpec | None:
    """Return the file server's spec if a file call or a snapshot capture needs that pod, or else None."""
    is_requested = environment.is_file_server_requested and environment.may_use_file_server
    return file_server_spec(environment) if environment.revision and (is_requested or for_capture) else None


def _release_helpers(environment: Environment) -> None:
    """Remove the network policies and secrets of the environment's helpers that have no pod."""
    if pod_actions.release_helpers(environment.pk):
        # Another reconcile may have made a helper pod meanwhile, which needs them again.
        latest = environments().get(pk=environment.pk)
        has_capture = bool(snapshotting.awaiting_capture(latest)) and latest.state != State.ACTIVE
        specs = [jobs.next_job(latest, [], has_capture=has_capture), _needed_file_server(latest, has_capture)]
        for spec in filter(None, specs):
            current.workloads().create(spec)


def _create_app(environment: Environment, actor: str) -> bool:
    """Create the app's pod and return True. If its spec is invalid, fail the environment and return False."""
    if not (environment.has_had_other_user or environment.definition.has_default_user):
        environments().filter(pk=environment.pk).update(has_had_other_user=True)
    try:
        current.workloads().create(environment_spec(environment))
    except (Invalid, SecretUnreadable) as error:
        reason = f"The pod cannot be made: {error.message}"
        environment.transition_to(Environment.fail, reason=reason, actor=actor)
        return False
    latest = environments().get(pk=environment.pk)
    if latest.generation != environment.generation and _should_run_app(latest, None, has_capture=False):
        # The row was stale, so the call may have put back an old network policy or old secrets.
        return _create_app(latest, actor)
    return True
