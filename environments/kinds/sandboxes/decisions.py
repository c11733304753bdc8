"""Pure functions that decide a session's next step, from its row, its pod and its node."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple

from django.conf import settings

from environments.controller.pod_actions import start_timeout
from environments.kinds.sandboxes.models import STARTING_STATES, Cause, Reason, Session
from environments.nodes.models import Node
from environments.runtime.pod import EXIT_REASONS, Pod

# After an outage of the API server, healthy nodes can look silent until their next heartbeat.
NODE_PROBLEM_GRACE = timedelta(seconds=30)


class SessionStep(Enum):
    CREATE_POD = auto()
    UNGATE_POD = auto()
    WAIT = auto()
    START = auto()
    ROUTE = auto()
    END = auto()
    TEAR_DOWN = auto()


class SessionDecision(NamedTuple):
    step: SessionStep
    cause: Cause | None = None
    """Why the session ends, if the step is END."""


def next_step(session: Session, pod: Pod | None, node: Node | None, *, is_node_down: bool) -> SessionDecision:
    """Return what to do next. `is_node_down` means that the caller has confirmed the node's problem."""
    is_starting = session.state in STARTING_STATES
    if not (is_starting or session.started):
        return SessionDecision(SessionStep.TEAR_DOWN)
    if is_starting and pod is None:
        return SessionDecision(SessionStep.CREATE_POD)
    if cause := explain_pod_loss(pod, node):
        return SessionDecision(SessionStep.END, cause)
    if node and is_node_down:
        return SessionDecision(SessionStep.END, explain_node_failure(node))
    if not is_starting:
        return SessionDecision(SessionStep.ROUTE)
    assert pod
    if pod.gated:
        return SessionDecision(SessionStep.UNGATE_POD)
    return SessionDecision(SessionStep.START if pod.serving else SessionStep.WAIT)


def is_converged(session: Session, pods: Sequence[Pod]) -> bool:
    """Return whether the session has exactly one pod, alive, at its address, and frozen only if paused.

    The pod need not be ready, because a run may close a port. If paused, the price must fit the pod's limit.
    """
    is_paused = session.state == Session.State.PAUSED and not session.is_being_captured
    if is_paused and any(pod.freeze_problem != session.freeze_problem for pod in pods):
        return False
    actual = [
        (pod.ref, pod.ended_or_terminating or pod.exit_code is not None, pod.ip, pod.frozen) for pod in pods
    ]
    return actual == [(session.ref, False, session.pod_ip, is_paused)]


def explain_pod_loss(pod: Pod | None, node: Node | None) -> Cause | None:
    """Return why a session must end if its pod is missing, dead or being deleted, and otherwise None."""
    if pod is None and node and node.closed and not node.problem:  # An eviction takes only a second or two.
        return Cause(Reason.HOST_MAINTENANCE, f"Its pod was removed from {node}, which is cordoned")
    if pod is None:
        detail = "Its pod is gone: its host or the local runtime was restarted, or it was deleted"
        return Cause(Reason.HOST_FAILURE, detail)
    if node and node.problem and pod.ended_or_terminating:
        return explain_node_failure(node)
    if pod.over_limit:
        return Cause(Reason.POLICY_VIOLATION, pod.describe_status())
    if pod.out_of_disk:
        return Cause(Reason.POLICY_VIOLATION, f"It used more disk than its tier has. {pod.describe_status()}")
    if pod.evicted or pod.terminating_since:
        detail = pod.describe_status() if pod.evicted else "Its pod was evicted, or deleted from outside"
        return Cause(Reason.HOST_MAINTENANCE, detail)
    if pod.init_error:
        return Cause(Reason.HOST_FAILURE, pod.describe_status())
    if pod.out_of_memory:
        return Cause(Reason.OOM, "It used more memory than its tier has. Choose a larger tier")
    if pod.reason in EXIT_REASONS or pod.cannot_start:
        return Cause(Reason.GUEST_PANIC, pod.describe_status())
    if pod.ended:  # Its node rejected it, shut down, or lost track of it.
        is_full = pod.reason.startswith("OutOf")
        return Cause(Reason.CAPACITY_UNAVAILABLE if is_full else Reason.HOST_FAILURE, pod.describe_status())
    return None


def explain_node_failure(node: Node) -> Cause:
    """Return the cause with which a session ends when its node has failed."""
    return Cause(Reason.HOST_FAILURE, f"Its node, {node}, has failed. {node.problem}".rstrip("."))


def has_lasting_problem(node: Node, now: datetime) -> bool:
    """Return whether the node has had its problem for too long to blame an outage of the API server."""
    return node.problem_since is not None and now - node.problem_since > NODE_PROBLEM_GRACE


def check_start_deadline(session: Session, pod: Pod | None, progress: str, now: datetime) -> Cause | None:
    """Return the cause to end a provisioning session that is late, or None. `progress` goes in its text."""
    if now - session.created_at <= start_timeout():
        return None
    has_no_node = pod is not None and pod.reason == "Unschedulable"
    reason = Reason.CAPACITY_UNAVAILABLE if has_no_node else Reason.PROVISION_TIMEOUT
    return Cause(reason, f"It was not ready after {settings.START_DEADLINE_S:g} s. {progress}".rstrip("."))
