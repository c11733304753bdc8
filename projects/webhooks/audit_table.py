"""The console's table of an object's audit events."""

from typing import Any

from django.template.loader import render_to_string

from projects.webhooks.models import Event

MAX_SHOWN = 10


def audit_table(subject: str) -> str:
    """Return an HTML table of who did what to the object with this id, newest first, or "-" if nobody did."""
    events = Event.objects.filter(subject=subject, is_audit=True).order_by("-sequence")[:MAX_SHOWN]
    rows = [{"at": each.created_at, "actor": each.data["actor"], "what": _describe(each)} for each in events]
    return render_to_string("console/audit_table.html", {"rows": rows}) if rows else "-"


def _describe(event: Event) -> str:
    """Return what the event records as a phrase, with the old and the new value of whatever it changed."""
    changes = event.data.get("changes", {}).items()
    described = (f"{name} from {_format(pair['from'])} to {_format(pair['to'])}" for name, pair in changes)
    return "; ".join(described) or event.type.partition(".")[2].replace("_", " ").capitalize()


def _format(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{name}={limit:.12g}" for name, limit in value.items()]
    return "none" if value in (None, []) else ", ".join(value) if isinstance(value, list) else str(value)
