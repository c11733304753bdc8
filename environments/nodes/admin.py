from django.contrib import admin
from django.db.models import Q

from environments.nodes import lifecycle
from environments.nodes.api import DrainInput
from environments.nodes.models import Node
from kimo.console import forms
from kimo.console.actions import Action
from kimo.console.filters import StateFilter
from kimo.console.model_admins import StateMachineAdmin

State = Node.State


class DrainForm(forms.ConsoleForm):
    serializer_class = DrainInput
    notice_s = forms.TextField(label="Preemptible sessions end after", initial="2m")
    deadline_s = forms.TextField(label="All other work ends after", initial="1h")


@admin.register(Node)
class NodeAdmin(StateMachineAdmin):
    icon, sidebar = "dns", ("Staff", 10)
    about = "A node is a machine that pods run on. Each shows here once the runtime has reported it."
    list_display = ["name", "state_label", "reason", "cpu", "memory_mib", "meter", "deadline", "changed_at"]
    list_filter = [StateFilter, "meter_is_silent"]
    search_fields = ["name", "=id"]
    fields = [
        *("id", "name", "state_label", "reason", "problem", "cpu", "memory_mib"),
        *("meter", "notice_until", "deadline", "created_at"),
    ]
    actions_detail = ["cordon", "uncordon", "drain", "retire"]

    def problem_filter(self) -> Q:
        return Q(state=State.UNHEALTHY) | Q(meter_is_silent=True, state__in=Node.serving_states)

    def describe_problem(self, instance: Node) -> tuple[str, str]:
        """Return a label and a sentence for the node's problem: it is unhealthy, or its meter is silent."""
        if instance.state == State.UNHEALTHY:
            return super().describe_problem(instance)
        return "silent", "Its meter has gone silent, so what runs on it is not being charged"

    def meter(self, node: Node) -> str:
        heard = f"heard at {node.meter_heard_at:%Y-%m-%d %H:%M:%S}" if node.meter_heard_at else "never heard"
        return f"Silent: {heard}" if node.meter_is_silent else heard.capitalize()

    cordon = Action(
        "Cordon", "It takes no new work. What runs goes on.", when=lambda n: n.state == State.READY
    ).calls(lifecycle.cordon)

    uncordon = Action(
        "Uncordon",
        "It takes work again, and any drain is cancelled.",
        when=lambda node: node.state in (State.CORDONED, State.DRAINING, State.MAINTENANCE),
    ).calls(lifecycle.uncordon)

    drain = Action(
        "Drain",
        "Environments move, and sessions and instances end.",
        when=lambda node: node.state in (State.READY, State.CORDONED, State.UNHEALTHY),
        form=DrainForm,
        danger=True,
    ).calls(lifecycle.drain)

    retire = Action(
        "Retire",
        "It stays cordoned, and Kimo stops using it.",
        when=lambda node: node.state in (State.PROVISIONING, State.UNHEALTHY, State.MAINTENANCE),
        danger=True,
    ).calls(lifecycle.retire)
