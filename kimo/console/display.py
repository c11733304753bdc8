"""Small pieces of HTML for the console. Their arguments are escaped."""

from django.template.loader import render_to_string
from django.urls import reverse
from django.utils.html import format_html

TONES = {
    "good": "active ready enabled running succeeded available attached paid current",
    "busy": "starting building pending creating provisioning queued uploading snapshotting draft coming",
    "wary": "unhealthy expiring paused stopping cordoned draining deleting finalized capped stuck "
    "maintenance",
    "bad": "failed failing disabled timed_out error past_due silent crashed full",
}
TONE_OF = {state: tone for tone, states in TONES.items() for state in states.split()}


def state_badge(state: str) -> str:
    """Return a badge that shows the state, in a colour that tells how healthy it is."""
    tone = TONE_OF.get(state.lower(), "")
    return format_html('<span class="kimo-pill {}">{}</span>', tone, state.replace("_", " "))


def link(url: str, text: object) -> str:
    return format_html('<a class="text-link" href="{}" rel="noreferrer">{}</a>', url, text)


def link_to(table: str, object_id: str, text: str = "") -> str:
    """Return a link to the page of an id that is kept without a foreign key."""
    return link(reverse(f"admin:{table}_change", args=[object_id]), text or object_id) if object_id else "-"


def preformatted(text: str) -> str:
    return render_to_string("console/preformatted.html", {"text": text})
