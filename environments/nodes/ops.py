"""Retention and metrics for nodes."""

from collections.abc import Iterator

from environments.nodes.models import LIVE, Node
from kimo.ops.metrics import Metric
from kimo.ops.retention import Rule, in_states, trace_rule

RETENTION_RULES = [Rule(Node, in_states("retired", due_at=None)), trace_rule(Node)]


def database_metrics() -> Iterator[Metric]:
    """Yield the number of live nodes in each state, and whether each node's meter is silent."""
    nodes = list(Node.objects.filter(LIVE).values_list("name", "state", "meter_is_silent"))
    counts = [(state, 0) for state in Node.State.values if state != Node.State.RETIRED]
    yield Metric("nodes", "In each state.", "state", counts + [(state, 1) for _, state, _ in nodes])
    silent = [(name, is_silent) for name, _, is_silent in nodes]
    yield Metric("meter_silent", "1 while what runs there is not charged for.", "node", silent)
