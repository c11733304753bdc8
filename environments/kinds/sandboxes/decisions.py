"""Pure functions that decide a session's next step, from its row, its pod and its node."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple

from django.conf import settings

from environments.kinds.sandboxes.models import STARTING_STATES, Cause, Reason, Session
from environments.nodes.models import Node
from environments.runtime.pod import CRASHES, Pod

# After an outage of the API server, nodes that are well can look silent until their next heartbeat.
DOUBTFUL_NODE = timedelta(seconds=30)


class Step(Enum):
    CREATE_POD = auto()
    UNGATE_POD = auto()
    WAIT = auto()
    START = auto()
    ROUTE = auto()
    END = auto()
    TEAR_DOWN = auto()


class Decision(NamedTuple):
    step: Step
    cause: Cause | None = None
    """Why the session ends, if the step is END."""


def next_step(session: Session, pod: Pod | None, node: Node | None, *, is_node_down: bool) -> Decision:
    """Return what to do next. `is_node_down` means that the caller has confirmed the node's problem."""
    is_starting = session.state in STARTING_STATES
    if not (is_starting or session.started):
        return Decision(Step.TEAR_DOWN)
    if is_starting and pod is None:
        return Decision(Step.CREATE_POD)
    if cause := loss(pod, node) or (host_failure(node) if node and is_node_down else None):
        return Decision(Step.END, cause)
    assert pod
    if not is_starting:
        return Decision(Step.ROUTE)
    return Decision(Step.UNGATE_POD if pod.gated else Step.START if pod.serving else Step.WAIT)


def is_converged(session: Session, pods: Sequence[Pod]) -> bool:
    """Return whether it has just the pod that it should. That need not be ready: a run may close a port."""
    seen = [(pod.ref, pod.gone or pod.exit_code is not None, pod.ip, pod.frozen) for pod in pods]
    return seen == [(session.ref, False, session.pod_ip, session.state == Session.State.PAUSED)]


def loss(pod: Pod | None, node: Node | None) -> Cause | None:
    """What has become of a pod that the session had."""
    if pod is None and node and node.closed and not node.problem:  # An eviction takes only a second or two.
        return Cause(Reason.HOST_MAINTENANCE, f"Its pod was removed from {node}, which is cordoned")
    if pod is None:
        return Cause(
            Reason.HOST_FAILURE,
            "Its pod is gone: its host or the local runtime was restarted, or it was deleted",
        )
    if node and node.problem and pod.gone:
        return host_failure(node)
    if pod.over_limit:
        return Cause(Reason.POLICY_VIOLATION, pod.explain())
    if pod.out_of_disk:
        return Cause(Reason.POLICY_VIOLATION, f"It used more disk than its tier has. {pod.explain()}")
    if pod.evicted or pod.terminating_since:
        how = pod.explain() if pod.evicted else "Its pod was evicted, or deleted from outside"
        return Cause(Reason.HOST_MAINTENANCE, how)
    if pod.prelude_error:
        return Cause(Reason.HOST_FAILURE, pod.explain())
    if pod.out_of_memory:
        return Cause(Reason.OOM, "It used more memory than its tier has. Choose a larger tier")
    if pod.reason in CRASHES or pod.hopeless:
        return Cause(Reason.GUEST_PANIC, pod.explain())
    if pod.ended:  # Its node refused it, shut down, or lost track of it.
        is_full = pod.reason.startswith("OutOf")
        return Cause(Reason.CAPACITY_UNAVAILABLE if is_full else Reason.HOST_FAILURE, pod.explain())
    return None


def host_failure(node: Node) -> Cause:
    return Cause(Reason.HOST_FAILURE, f"Its node, {node}, has failed. {node.problem}".rstrip("."))


def is_surely_down(node: Node, now: datetime) -> bool:
    return node.problem_since is not None and now - node.problem_since > DOUBTFUL_NODE


def lateness(session: Session, pod: Pod | None, progress: str, now: datetime) -> Cause | None:
    """Of one that is still provisioning."""
    if now - session.created_at <= timedelta(seconds=settings.START_DEADLINE_S):
        return None
    has_no_node = pod is not None and pod.reason == "Unschedulable"
    reason = Reason.CAPACITY_UNAVAILABLE if has_no_node else Reason.PROVISION_TIMEOUT
    return Cause(reason, f"It was not ready after {settings.START_DEADLINE_S:g} s. {progress}".rstrip("."))
