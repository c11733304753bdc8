"""What each cluster test does. A step creates the pods that are missing, and reads those that have ended."""

import signal
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple

from django.conf import settings
from django.utils import timezone

from environments.controller import helper_pods, pod_actions
from environments.controller.helper_pods import HelperResult
from environments.nodes.cluster_tests import pods as specs
from environments.nodes.cluster_tests.policy_probe import ENFORCED, NOT_ENFORCED
from environments.runtime import current
from environments.runtime.pod import PULL_ERROR_REASONS, Pod
from kimo.core.models import ClusterTest

# How long a forbidden port may stay open. After a pass it is longer, so that the restart of a policy agent
# does not halt every tenant.
POLICY_GRACE_S, POLICY_GRACE_AFTER_PASS_S = 20, 120
COMMAND_TIMEOUT = timedelta(minutes=4)
KILLED_CODES = (128 + signal.SIGKILL, 128 + signal.SIGTERM)
MAX_OUTPUT_LINES = 20


class Conclusion(NamedTuple):
    """The end of a run. `passed` is None if it had no clear result."""

    passed: bool | None
    problem: str = ""


class Waiting(NamedTuple):
    obstacle: str
    """What holds the run up, or "" if its pods are getting on."""


class PodView(NamedTuple):
    """What a pod sees of its surroundings: its kernel's release, and the words of its /proc/self/uid_map."""

    kernel: str
    uid_map: list[str]


def try_policies(test: ClusterTest, pods: Sequence[Pod]) -> Conclusion | Waiting:
    """Have one pod connect to another against their policies. Kimo's own traffic would prove nothing."""
    server = helper_pods.run(specs.server(test.run_id), pods)
    if server.failed or server.succeeded:
        return Conclusion(None, f"The pod that listens has ended. {server.message}")
    if not (server.pod and server.pod.is_running):
        return _wait_for(server)
    grace_s = POLICY_GRACE_AFTER_PASS_S if test.passed else POLICY_GRACE_S
    client = helper_pods.run(specs.client(test.run_id, server.pod.ip, grace_s), pods)
    if client.failed:
        return Conclusion(None, client.message)
    verdict = _read_output(client).strip()
    if verdict == ENFORCED:
        return Conclusion(True)
    if verdict.startswith(NOT_ENFORCED):
        rules = " and ".join(sorted(verdict.removeprefix(NOT_ENFORCED).split()))
        return Conclusion(
            False, f"One pod has reached another against the {rules} rules of their NetworkPolicies"
        )
    return _wait_for(client)


def try_claim(test: ClusterTest, pods: Sequence[Pod]) -> Conclusion | Waiting:
    """Have a pod write to the shared claim, as a workload's does."""
    writer = helper_pods.run(specs.writer(test.run_id), pods)
    if writer.failed:
        return _failure(writer, writer.message)
    return Conclusion(True) if writer.succeeded else _wait_for(writer, if_late=False)


def try_users(test: ClusterTest, pods: Sequence[Pod]) -> Conclusion | Waiting:
    """Have root write in a pod with its own users. An ordinary pod goes first, to rule out other causes."""
    control = helper_pods.run(specs.writer(test.run_id), pods)
    if control.failed:
        return Conclusion(None, f"Even an ordinary pod fails. {control.message}")
    if (ordinary := _read_view(control)) is None:
        return _wait_for(control)
    root = helper_pods.run(specs.root_writer(test.run_id), pods)
    if root.failed:
        return _failure(root, f"A pod that is root with users of its own fails. {root.message}")
    if (own := _read_view(root)) is None:
        return _wait_for(root, if_late=None if test.passed else False)
    if settings.KUBERNETES["runtime_class"]:
        return _judge_sandbox(own.kernel, "KIMO_RUNTIME_CLASS")
    if is_own_namespace(own.uid_map, ordinary.uid_map):
        return Conclusion(True)
    return Conclusion(False, "The cluster ignores `hostUsers: false`, so root in a pod is root on its node")


def try_builds(test: ClusterTest, pods: Sequence[Pod]) -> Conclusion | Waiting:
    """Have a pod of the builders' RuntimeClass show its kernel."""
    if test.runtime_class != settings.KUBERNETES["build_runtime_class"]:
        return Conclusion(None, f"The worker's KIMO_BUILD_RUNTIME_CLASS is not `{test.runtime_class}`")
    builder = helper_pods.run(specs.builder(test.run_id), pods)
    if builder.failed:
        return _failure(builder, f"A pod of KIMO_BUILD_RUNTIME_CLASS fails. {builder.message}")
    if (view := _read_view(builder)) is None:
        return _wait_for(builder, if_late=None if test.passed else False)
    return _judge_sandbox(view.kernel, "KIMO_BUILD_RUNTIME_CLASS")


def is_own_namespace(uid_map: list[str], ordinary_map: list[str]) -> bool:
    """Return whether the words of a pod's /proc/self/uid_map show a user namespace that is not its node's.

    A node may itself be in a user namespace, as with rootless kind, and an ordinary pod then shows its map.
    """
    return len(uid_map) >= 3 and uid_map != ordinary_map and uid_map[:2] != ["0", "0"]


def _judge_sandbox(kernel: str, setting: str) -> Conclusion:
    """Pass if no node has the kernel that a pod of the RuntimeClass sees. gVisor and Kata bring their own."""
    if any(node.kernel == kernel for node in current.nodes().list()):
        return Conclusion(False, f"{setting} is no sandbox: its pods run on their node's own kernel")
    return Conclusion(True)


def _read_view(writer: HelperResult) -> PodView | None:
    """Return what the pod has printed, or None until all of its output is there."""
    words = _read_output(writer).split()
    return PodView(words[0], words[1:-1]) if words[-1:] == ["end"] else None


def _read_output(helper: HelperResult) -> str:
    """Return the output of a helper that has succeeded, and otherwise nothing."""
    return current.workloads().logs(helper.pod, MAX_OUTPUT_LINES) if helper.pod and helper.succeeded else ""


def _wait_for(helper: HelperResult, *, if_late: bool | None = None) -> Conclusion | Waiting:
    """Wait for a helper, or once it is overdue, end the run with the result `if_late`."""
    pod = helper.pod
    reason = "The output of its pod cannot be read" if helper.succeeded else helper.reason
    if pod and timezone.now() - pod.created_at > pod_actions.start_timeout() + COMMAND_TIMEOUT:
        is_telling = not (helper.succeeded or _is_unrelated(helper))
        return Conclusion(if_late if is_telling else None, f"Its pod did not finish in time. {reason}")
    is_routine = reason == helper_pods.BEING_MADE or (pod and not helper.is_blocked)
    return Waiting("" if is_routine or helper.succeeded else reason)


def _is_unrelated(helper: HelperResult) -> bool:
    """Return whether the helper was killed, or lacks its image or a node. That says nothing of its test."""
    if (pod := helper.pod) is None:
        return False
    lacks_room = pod.reason == "Unschedulable" and "volume" not in pod.message.lower()
    return lacks_room or pod.reason in PULL_ERROR_REASONS or pod.exit_code in KILLED_CODES


def _failure(helper: HelperResult, problem: str) -> Conclusion:
    return Conclusion(None if _is_unrelated(helper) else False, problem)


STEPS: dict[str, Callable[[ClusterTest, Sequence[Pod]], Conclusion | Waiting]] = {
    ClusterTest.Name.POLICIES: try_policies,
    ClusterTest.Name.USERS: try_users,
    ClusterTest.Name.CLAIM: try_claim,
    ClusterTest.Name.BUILDS: try_builds,
}
