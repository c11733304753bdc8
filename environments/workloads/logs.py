"""A workload's output, with its secrets taken out."""

from contextlib import suppress

from environments.controller import pod_actions
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import MAIN
from environments.workloads.models import Workload
from kimo.core.crypto import Unreadable
from kimo.core.errors import Invalid


def read(workload: Workload, lines: int, service: str = "") -> str:
    """From its newest pod, or else what was kept of the last one that crashed."""
    if service and service not in {each.name for each in workload.definition.services}:
        raise Invalid.field("service", f"Its template has no service named {service!r}.")
    runtime = current.workloads()
    # One that has ended no longer knows its secrets, so its terminating pod must not be read.
    pods = [pod for pod in runtime.list(workload.pk) if pod.ref.role == MAIN] if workload.needs_pod else []
    pod = max(pods, key=lambda pod: (pod.ref.generation, not pod.gone), default=None)
    text = pod_actions.redact(runtime.logs(pod, lines, service), workload.secrets) if pod else ""
    return text or "".join(workload.last_logs.splitlines(keepends=True)[-lines:])


def last_log_lines(workload: Workload, pod: Pod | None) -> str:
    with suppress(Unreadable):
        return pod_actions.last_log_lines(pod, workload.secrets) if pod else ""
    return ""
