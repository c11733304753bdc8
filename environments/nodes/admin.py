from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest
from django.utils.html import format_html

from environments.nodes import lifecycle
from environments.nodes.api import DrainInput
from environments.nodes.cluster_tests.checks import describe_halted_tenants
from environments.nodes.models import Node
from environments.runtime import current
from environments.workloads.admin import warning_checks
from environments.workloads.models import Workload
from kimo.console import forms, inputs, outages
from kimo.console.actions import Action
from kimo.console.display import link
from kimo.console.filters import StateFilter
from kimo.console.links import changelist_url, detail_url
from kimo.console.model_admins import StateMachineAdmin
from kimo.core.errors import KimoError
from projects.access import Scope

State = Node.State
CLOSED_STATES: dict[str, str] = {
    State.CORDONED: "It takes no new work until it is uncordoned",
    State.DRAINING: "Its work is being moved or ended. Uncordon it to stop that",
    State.MAINTENANCE: "It is empty, and takes no work until it is uncordoned",
}


def _warn_if_last(node: Node, question: str, way_back: str) -> str:
    """Return the question, with a warning if no other node would take work."""
    if Node.objects.filter(state=State.READY).exclude(pk=node.pk).exists():
        return question
    return f"{question} No other node takes work, so nothing can start or wake until you {way_back} it."


def _describe_lack_of_nodes(scope: Scope) -> str:
    """Return a message for every page if there are nodes and none of them takes work, or else ""."""
    states = set(Node.objects.values_list("state", flat=True).distinct())
    if not states or states & {State.READY, State.PROVISIONING}:
        return ""
    problem = "No node takes work, so nothing starts or wakes."
    if not scope.staff:
        return f"{problem} Staff can reopen one."
    return format_html("{} {}", problem, link(changelist_url(Node), "Uncordon or readmit one."))


def _describe_closed_node(workload: Workload, scope: Scope) -> str:
    """Return a warning if the workload's pod is on a draining or unhealthy node, or else ""."""
    troubled = Node.objects.filter(state__in=[State.DRAINING, State.UNHEALTHY])
    if not (workload.needs_pod and troubled.exists()):
        return ""
    try:
        node = troubled.filter(name__in=[pod.node for pod in current.workloads().list(workload.pk)]).first()
    except KimoError:
        return ""  # The outage is shown on every page.
    if not node:
        return ""
    if node.state == State.UNHEALTHY:
        problem = "Its node is unhealthy, so its pod may be lost."
    else:
        problem = f"Its node is being drained, so its pod ends by {node.deadline:%Y-%m-%d %H:%M} UTC."
        problem += (
            " An environment then moves, and a session or an instance ends. Staff can uncordon the node."
        )
    return format_html("{} {}", problem, link(detail_url(node), node)) if scope.staff else problem


outages.checks.append(_describe_lack_of_nodes)
outages.checks.append(describe_halted_tenants)
warning_checks.append(_describe_closed_node)


class DrainForm(forms.ConsoleForm):
    serializer_class = DrainInput
    notice_s = inputs.TextField(required=True, label="Preemptible sessions end after", initial="2m")
    deadline_s = inputs.TextField(required=True, label="All other work ends after", initial="1h")


def _explain_unmetered(node: Node) -> str:
    """Return why what runs on the node is not being charged, or "" if its meter works."""
    if node.meter_problem:
        cause = node.meter_problem.rstrip(".")
        return f"Its meter cannot list its pods, so what runs on it is not being charged. {cause}"
    return (
        "Its meter has gone silent, so what runs on it is not being charged" if node.meter_is_silent else ""
    )


@admin.register(Node)
class NodeAdmin(StateMachineAdmin):
    icon, sidebar = "dns", ("Staff", 10)
    about = "A node is a machine that pods run on. Each shows here once the runtime has reported it."
    list_display = ["name", "state_label", "reason", "cpu", "memory_mib", "meter", "changed_at"]
    list_filter = [StateFilter, "meter_is_silent"]
    search_fields = ["name", "=id"]
    fields = [
        *("id", "name", "state_label", "reason", "problem", "cpu", "memory_mib"),
        *("meter", "notice_until", "deadline", "created_at"),
    ]
    buttons = ["cordon", "uncordon", "drain", "retire", "readmit"]

    def problem_filter(self) -> Q:
        is_unmetered = (Q(meter_is_silent=True) | ~Q(meter_problem="")) & Q(state__in=Node.serving_states)
        return Q(state__in=[State.UNHEALTHY, *CLOSED_STATES]) | is_unmetered

    def describe_problem(self, instance: Node) -> tuple[str, str]:
        """Return a label and a sentence for the node's problem: its state, its meter, or both."""
        advice = CLOSED_STATES.get(
            instance.state, instance.reason if instance.state == State.UNHEALTHY else ""
        )
        unmetered = _explain_unmetered(instance) if instance.state in Node.serving_states else ""
        return instance.state if advice else "silent", ". ".join(filter(None, [advice, unmetered]))

    def list_warnings(self, request: HttpRequest, instance: Node) -> list[str]:
        if instance.state == State.RETIRED:
            return ['It takes no work. "Readmit" brings it back, if its machine is still in the cluster.']
        return [f"{problem}."] if (problem := self.describe_problem(instance)[1]) else []

    def meter(self, node: Node) -> str:
        heard = f"heard at {node.meter_heard_at:%Y-%m-%d %H:%M:%S}" if node.meter_heard_at else "never heard"
        return f"Silent: {heard}" if node.meter_is_silent else heard.capitalize()

    cordon = Action(
        "Cordon",
        lambda node: _warn_if_last(node, "It takes no new work. What runs goes on.", "uncordon"),
        when=lambda n: n.state == State.READY,
    ).calls(lifecycle.cordon)

    uncordon = Action(
        "Uncordon",
        "It takes work again, and any drain is cancelled.",
        when=lambda node: node.state in (State.CORDONED, State.DRAINING, State.MAINTENANCE),
    ).calls(lifecycle.uncordon)

    drain = Action(
        "Drain",
        lambda node: _warn_if_last(node, "Environments move, and sessions and instances end.", "uncordon"),
        when=lambda node: node.state in (State.READY, State.CORDONED, State.UNHEALTHY),
        form=DrainForm,
        danger=True,
    ).calls(lifecycle.drain)

    retire = Action(
        "Retire",
        lambda node: _warn_if_last(node, "It stays cordoned, and Kimo stops using it.", "readmit"),
        when=lambda node: node.state in (State.PROVISIONING, State.UNHEALTHY, State.MAINTENANCE),
        danger=True,
    ).calls(lifecycle.retire)

    readmit = Action(
        "Readmit", "It takes work again, once it is healthy.", when=lambda node: node.state == State.RETIRED
    ).calls(lifecycle.readmit)
