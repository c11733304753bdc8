"""The console's fields for a session's egress, and its table of refusals."""

from typing import Any

from django.template.loader import render_to_string

from environments.catalog.forms import LISTED, destinations_field, initial_egress, read_egress
from environments.kinds.sandboxes.egress import policy
from environments.kinds.sandboxes.egress.serializers import EgressInput
from environments.kinds.sandboxes.models import Session
from environments.runtime import egress
from kimo.console import forms, inputs


def network_field() -> inputs.SelectField:
    choices = [("", "All that its template allows"), ("false", "None"), LISTED]
    return inputs.SelectField("Network", choices=choices, required=False)


class EgressForm(forms.ConsoleForm):
    serializer_class = EgressInput
    egress = network_field()
    destinations = destinations_field()

    def prepare(self) -> None:
        self.initial = {} if self.instance.egress in (None, True) else initial_egress(self.instance.egress)

    def body(self) -> dict[str, Any]:
        allowed = read_egress(self)
        return {"egress": None if allowed == "" else allowed}


def describe_egress(session: Session) -> str:
    """Return what the session may reach, in a few words."""
    entries = egress.entries_of(policy.in_force(session))
    words = ("The internet" if each == egress.ANYWHERE else each.replace("!", "not ") for each in entries)
    return ", ".join(words) or "None"


def refusals_table(session: Session) -> str:
    return render_to_string("console/egress_refusals.html", {"refusals": session.egress_refusals.all()})
