"""Helper pods, which Kimo runs for jobs of its own, such as seeding a workspace or serving its files."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum, auto

from django.utils import timezone

from environments.controller import pod_actions
from environments.runtime import current
from environments.runtime.pod import Phase, Pod
from environments.runtime.spec import PodSpec
from environments.runtime.workloads import SpecRejected

# A failed helper stays this long from its creation, for the operator to see.
RETRY_FAILED_AFTER = timedelta(seconds=60)
BEING_MADE = "Its pod is being made"

log = logging.getLogger(__name__)


class Status(Enum):
    PENDING = auto()
    SUCCEEDED = auto()
    FAILED = auto()


@dataclass(frozen=True)
class HelperResult:
    status: Status
    reason: str
    pod: Pod | None = None
    """None while the pod is being created or replaced, and if the runtime has rejected its spec."""
    logs: str = ""
    """The last lines of a command that has failed."""

    @property
    def succeeded(self) -> bool:
        return self.status == Status.SUCCEEDED

    @property
    def failed(self) -> bool:
        return self.status == Status.FAILED

    @property
    def is_blocked(self) -> bool:
        """Whether it is pending for a reason that is worth showing, such as a failed image pull."""
        # A kubelet reports a command's clean exit some seconds before it reports that the pod has succeeded.
        has_problem = self.pod is not None and self.pod.has_problem and self.pod.exit_code != 0
        return self.status == Status.PENDING and has_problem

    @property
    def message(self) -> str:
        """The reason and the end of the logs, as one text with no final full stop."""
        return f"{self.reason}. {self.logs[-300:]}".strip(". \n")


def run(spec: PodSpec, pods: Sequence[Pod]) -> HelperResult:
    """Create the helper unless it is among its owner's `pods`, and return how it is doing. It never waits.

    The caller deletes a helper that has succeeded. One that has failed is deleted after a while, so a
    caller that keeps asking gets a retry.
    """
    pod = next((pod for pod in pods if pod.ref.name == spec.ref.name), None)
    if pod and pod.ref.generation == spec.ref.generation:
        return check(pod)
    try:
        if pod:  # It is of another generation, and the next call creates its replacement.
            pod_actions.delete(pod)
        else:
            current.workloads().create(spec)
    except SpecRejected as error:
        log.warning("The helper pod %s was rejected: %s", spec.ref.name, error.message)
        return HelperResult(Status.FAILED, error.message)
    return HelperResult(Status.PENDING, BEING_MADE)


def run_only(spec: PodSpec | None, pods: Sequence[Pod]) -> HelperResult:
    """Delete all of `pods` but this helper's, and run it. With no spec, the result is pending with no pod."""
    for pod in pods:
        if not (spec and spec.ref.name == pod.ref.name):
            pod_actions.delete_and_release(pod)
    return run(spec, pods) if spec else HelperResult(Status.PENDING, "")


def check(pod: Pod) -> HelperResult:
    """Return how an existing helper is doing. One that its node has lost is deleted, and is pending."""
    if pod.terminating_since or (pod.failed_by_node and pod.phase != Phase.SUCCEEDED):
        pod_actions.delete_dead([pod])
        return HelperResult(Status.PENDING, pod.describe_status())
    if pod.phase == Phase.FAILED or pod.cannot_start:
        logs = pod_actions.last_log_lines(pod)
        if timezone.now() - pod.created_at > RETRY_FAILED_AFTER:
            pod_actions.delete(pod)
        return HelperResult(Status.FAILED, pod.describe_status(), pod, logs)
    status = Status.SUCCEEDED if pod.phase == Phase.SUCCEEDED else Status.PENDING
    return HelperResult(status, pod.describe_status(), pod)
