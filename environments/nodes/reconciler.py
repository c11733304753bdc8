"""Copies a node's health from the runtime, applies its cordon there, and queues the node's workloads."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from django.db import IntegrityError, transaction
from django.utils import timezone

from environments.controller import pod_actions
from environments.controller.registry import pod_controllers
from environments.nodes.models import LIVE, Node, find
from environments.runtime import current
from environments.runtime.nodes import NodeInfo
from environments.runtime.pod import Pod
from environments.runtime.workloads import NeedsOperator
from kimo.core.db.state_machine import Columns
from kimo.core.scheduling import controllers, deadlines

LEFT_CLUSTER = "It has left the cluster."
State = Node.State


def reconcile(name: str, actor: str) -> None:
    """Sync the node's row with the runtime, create a row for a new node, and delete a lost node's pods."""
    # Read the row first, so that the runtime's answer is newer than any request that the row calls applied.
    node = find(name)
    if node and not node.is_applied:
        apply_to_runtime(node)
    host = next(iter(current.nodes().list(name)), None)
    if node:
        _reconcile_node(node, host if host and host.uid == node.uid else None, actor)
    if node and host is None:
        # Kubernetes would take a minute to notice that these pods have no node.
        for pod in current.workloads().list(node=name):
            pod_actions.delete(pod)
    if host and (node is None or _has_been_replaced(node, host)):
        with suppress(IntegrityError), transaction.atomic():  # Another process has found it, too.
            node = Node(name=name, uid=host.uid, cpu=host.cpu, memory_mib=host.memory_mib)
            _sync_health(node.save_new(reason="Found in the runtime", actor=actor), host, actor)
            _sync_cordon(node, host, actor)


def find_drifted() -> Iterator[str]:
    """Yield the names of the nodes that are new, gone, unhealthy or not open."""
    try:
        hosts = {host.name: host for host in current.nodes().list()}
    except NeedsOperator:  # Kimo may not list nodes, which the watcher logs.
        return
    for node in Node.objects.filter(LIVE):
        host = hosts.pop(node.name, None)
        is_healthy = host and (host.uid, host.problem, host.cordoned) == (node.uid, "", False)
        if not (is_healthy and node.state == State.READY):
            yield node.name
    yield from hosts


def apply_to_runtime(node: Node) -> None:
    """Cordon, uncordon or retire the node in the runtime as its row asks, and mark the request applied."""
    for host in current.nodes().list(node.name):
        if host.uid == node.uid and node.state == State.RETIRED:
            current.nodes().retire(host)
        elif host.uid == node.uid:
            current.nodes().cordon(host, cordoned=node.closed)
    if not node.update_if_current(is_applied=True):  # A stale call may have undone a newer request.
        Node.objects.filter(pk=node.pk).update(is_applied=False, due_at=timezone.now())


def _has_been_replaced(node: Node, host: NodeInfo) -> bool:
    """Return whether the node is retired, but its name has a new host or was uncordoned from outside."""
    was_uncordoned = node.is_applied and not host.cordoned
    return node.state == State.RETIRED and (host.uid != node.uid or was_uncordoned)


def _reconcile_node(node: Node, host: NodeInfo | None, actor: str) -> None:
    """Sync the node's health and cordon, finish a drain if it is empty, and queue the owners of its pods.

    `host` is the runtime's view of the node, or None if the node has left the cluster.
    """
    if node.state != State.RETIRED:
        _sync_health(node, host, actor)
    if host and node.state != State.RETIRED:
        _sync_cordon(node, host, actor)
    pods = [pod for pod in current.workloads().list(node=node.name) if not pod.ended]
    if node.deadline and _is_empty(node, pods):
        node.transition_to(Node.enter_maintenance, reason="Nothing of Kimo's runs on it", actor=actor)
    for owner in {pod.ref.owner for pod in pods if pod.ref.owner.kind in pod_controllers()}:
        controllers.enqueue_reconcile(owner.kind, owner.id)
    _reschedule(node, pods)


def _sync_health(node: Node, host: NodeInfo | None, actor: str) -> None:
    """Copy the host's problem and size to the node, and mark it unhealthy, healthy or (no host) retired."""
    problem = host.problem if host else LEFT_CLUSTER
    since = (node.problem_since or timezone.now()) if problem else None
    columns: Columns = {"problem": problem, "problem_since": since}
    if host:
        columns |= {"cpu": host.cpu, "memory_mib": host.memory_mib}
    has_changed = any(getattr(node, name) != value for name, value in columns.items())
    if has_changed and not node.update_if_current(**columns):
        return
    if problem and node.state in Node.serving_states:
        node.transition_to(Node.mark_unhealthy, reason=problem, actor=actor)
    if host is None and node.state not in Node.serving_states:
        node.transition_to(Node.retire, reason=LEFT_CLUSTER, actor=actor)
    elif not problem and node.state in (State.PROVISIONING, State.UNHEALTHY):
        _recover(node, actor)


@transaction.atomic
def _recover(node: Node, actor: str) -> None:
    """Move a node that has become healthy to READY or CORDONED, and resume a drain that was interrupted."""
    was_cordoned = node.closed and node.state == State.UNHEALTHY
    transition = Node.recover_cordoned if was_cordoned else Node.mark_ready
    if node.transition_to(transition, reason="It is healthy", actor=actor) and node.deadline:
        times = {"notice_until": node.notice_until, "deadline": node.deadline}
        node.transition_to(Node.drain, reason="Its drain goes on", actor=actor, **times)


def _sync_cordon(node: Node, host: NodeInfo, actor: str) -> None:
    """Adopt a cordon or uncordon that was made outside Kimo, such as with kubectl."""
    if not node.is_applied or host.cordoned == node.closed:
        return
    if node.state == State.READY:
        node.transition_to(Node.cordon, reason="Cordoned from outside", actor=actor)
    elif node.state in (State.CORDONED, State.DRAINING, State.MAINTENANCE):
        node.transition_to(Node.uncordon, reason="Uncordoned from outside", actor=actor)
    else:
        return  # The change is adopted once the node is healthy.
    node.update_if_current(is_applied=True)


def _is_empty(node: Node, pods: Sequence[Pod]) -> bool:
    """Return whether the node has no pods. Terminating pods do not count on an unhealthy node."""
    return all(pod.ended_or_terminating for pod in pods) if node.state == State.UNHEALTHY else not pods


def _reschedule(node: Node, pods: Sequence[Pod]) -> None:
    """Set when the node is next due: soon while a drain or a request is pending, and otherwise never."""
    now = timezone.now()
    waits = [moment - now for moment in (node.notice_until, node.deadline) if moment and moment > now]
    waits.append(
        deadlines.REQUEUE_AFTER / 5
        if all(pod.ended_or_terminating for pod in pods)
        else deadlines.REQUEUE_AFTER
    )
    deadlines.reschedule(node, is_settled=node.is_applied and not node.deadline, after=min(waits))
