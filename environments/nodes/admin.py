from django.contrib import admin
from unfold.forms import BaseDialogForm

from environments.nodes import lifecycle
from environments.nodes.models import Node
from kimo.core.console import DurationField, StateMachineAdmin, console_action

State = Node.State


class DrainForm(BaseDialogForm):
    notice_s = DurationField(label="Preemptible sessions end after", initial="2m")
    deadline_s = DurationField(label="All other work ends after", initial="1h")


@admin.register(Node)
class NodeAdmin(StateMachineAdmin):
    list_display = ["name", "state_label", "reason", "cpu", "memory_mib", "meter", "deadline", "changed_at"]
    list_filter = ["state"]
    search_fields = ["name", "=id"]
    readonly_fields = fields = [
        *("id", "name", "state_label", "reason", "problem", "cpu", "memory_mib"),
        *("meter", "notice_until", "deadline", "created_at"),
    ]
    actions_detail = ["cordon", "uncordon", "drain", "retire"]

    def meter(self, node: Node) -> str:
        heard = f"heard at {node.meter_heard_at:%Y-%m-%d %H:%M:%S}" if node.meter_heard_at else "never heard"
        return f"Silent: {heard}" if node.meter_is_silent else heard.capitalize()

    @console_action(
        "Cordon", "It takes no new work. What runs goes on.", when=lambda n: n.state == State.READY
    )
    def cordon(self, node: Node, actor: str) -> None:
        lifecycle.cordon(node, actor=actor)

    @console_action(
        "Uncordon",
        "It takes work again, and any drain is called off.",
        when=lambda node: node.state in (State.CORDONED, State.DRAINING, State.MAINTENANCE),
    )
    def uncordon(self, node: Node, actor: str) -> None:
        lifecycle.uncordon(node, actor=actor)

    @console_action(
        "Drain",
        "Environments move, and sessions and instances end.",
        when=lambda node: node.state in (State.READY, State.CORDONED, State.UNHEALTHY),
        form=DrainForm,
        danger=True,
    )
    def drain(self, node: Node, actor: str, **times: float) -> None:
        lifecycle.drain(node, actor=actor, **times)

    @console_action(
        "Retire",
        "It stays cordoned, and Kimo is done with it.",
        when=lambda node: node.state in (State.PROVISIONING, State.UNHEALTHY, State.MAINTENANCE),
        danger=True,
    )
    def retire(self, node: Node, actor: str) -> None:
        lifecycle.retire(node, actor=actor)
