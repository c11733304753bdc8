"""Keeps pods from starting without the network isolation that they need."""

from django.conf import settings

from environments.runtime import current
from environments.runtime.workloads import NeedsOperator
from kimo.core.errors import Invalid
from projects.models import IsolationRequired, lacks_isolation, operator_organization_id


class IsolationUnknown(NeedsOperator):
    def __init__(self) -> None:
        super().__init__(
            "Kimo is still testing whether this cluster enforces NetworkPolicies. "
            "If that takes more than a few minutes, `kimo doctor` tells the operator why."
        )


def check_organization(organization_id: str) -> None:
    """Raise Invalid if the organization's code may not run here, or IsolationUnknown if it has to wait."""
    if settings.RUNTIME != "kubernetes" or settings.ISOLATION_IS_OPTIONAL:
        return
    if lacks_isolation(organization_id):
        raise Invalid(IsolationRequired().message.rstrip("."))
    if not current.cluster_features().enforces_policies and organization_id != operator_organization_id():
        raise IsolationUnknown


def check_offline(field: str = "offline") -> None:
    """Raise Invalid if a pod cannot be cut off from the network, or IsolationUnknown if nobody knows yet."""
    features = current.cluster_features()
    if settings.RUNTIME == "kubernetes" and features.enforces_policies is None:
        raise IsolationUnknown
    if problem := features.isolation.problem or current.cached_isolation().problem:
        what = "be taken offline" if field == "offline" else "have an egress of its own"
        raise Invalid.field(field, f"No session can {what}, because {problem}.")


def explain_open_network() -> str:
    """Return why offline pods that already run are not cut off from the network, or "" if they are.

    The cached result spares a query for each of many pods, and the stored one confirms a problem.
    """
    return current.cached_isolation().problem and current.cluster_features().isolation.problem
