"""The checks of `kimo doctor` on the nodes: their meters report, and each tier fits on one of them."""

from collections.abc import Iterator, Sequence

from django.conf import settings

from billing.tiers import Tier
from environments.nodes.models import Node
from environments.runtime import current
from environments.runtime.nodes import NodeInfo
from environments.runtime.workloads import RuntimeUnavailable
from kimo.core.observability.checks import Check, failed, passed, skipped, warned

MAX_NAMED_NODES = 5
FIX_METER = "Start `kimo up`, or each node's `kimo serve meter`. If it runs, read its log."


def check_meters() -> Check:
    """Check that the meter of each node that serves has been heard lately, and can see its pods."""
    nodes = list(Node.objects.filter(state__in=Node.serving_states).order_by("name"))
    unpaid = "What runs there is not charged, and no spend cap can stop it."
    if blind := [node for node in nodes if node.meter_problem]:
        return failed("meters", f"No usage comes from {_join_names(blind)}. {unpaid}", blind[0].meter_problem)
    if silent := [node for node in nodes if node.meter_is_silent]:
        return failed("meters", f"The meter is silent on {_join_names(silent)}. {unpaid}", FIX_METER)
    if unheard := [node for node in nodes if node.meter_heard_at is None]:
        return warned("meters", f"No meter has reported yet from {_join_names(unheard)}.", FIX_METER)
    if not nodes:
        return warned("meters", "Kimo knows of no node that serves.", "See `kimo nodes list`.")
    return passed("meters", f"Each node's meter reports: {len(nodes)} of {len(nodes)}.")


def check_sizes() -> Iterator[Check]:
    """Yield checks that each tier, and on Kubernetes a builder, would fit on some open and empty node."""
    try:
        hosts = [host for host in current.nodes().list() if not (host.problem or host.cordoned)]
    except RuntimeUnavailable:
        hosts = []
    if not hosts:
        yield skipped("tiers", "That needs a node that takes new pods.")
        return
    sizes = {f"Tier {number}": Tier(*size) for number, size in enumerate(settings.TIERS, 1)}
    misfits = [misfit for name, size in sizes.items() if (misfit := describe_misfit(name, size, hosts))]
    fix = "Add a larger node, or change KIMO_TIERS."
    if len(misfits) == len(sizes):
        yield failed("tiers", " ".join(misfits), fix)
    elif misfits:
        yield warned("tiers", " ".join(misfits), fix)
    else:
        yield passed("tiers", "Each tier fits on some node.")
    if settings.RUNTIME == "kubernetes" and settings.REGISTRY:
        if misfit := describe_misfit("A builder", Tier(*settings.BUILD_SIZE), hosts):
            yield warned("builders", misfit, "Add a larger node, or lower KIMO_BUILD_SIZE.")
        else:
            yield passed("builders", "A builder fits on some node.")


def describe_misfit(name: str, size: Tier, hosts: Sequence[NodeInfo]) -> str:
    """Return a sentence on what the nearest node lacks for a pod of this size, or "" if one has it all."""

    def find_shortfalls(host: NodeInfo) -> list[str]:
        offers = Tier(host.cpu, host.memory_mib, size.disk_mib if host.disk_mib is None else host.disk_mib)
        amounts = zip(size, offers, ("CPU", "MiB of memory", "MiB of disk"), strict=True)
        return [
            f"{need:.10g} {unit} ({host.name} has {has:.10g})" for need, has, unit in amounts if need > has
        ]

    shortfalls = min(map(find_shortfalls, hosts), key=len)
    return f"{name} fits on no node: it needs {' and '.join(shortfalls)}." if shortfalls else ""


def _join_names(nodes: Sequence[Node]) -> str:
    more = f" and {len(nodes) - MAX_NAMED_NODES} more" if len(nodes) > MAX_NAMED_NODES else ""
    return ", ".join(node.name for node in nodes[:MAX_NAMED_NODES]) + more
