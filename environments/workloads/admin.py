"""The console's base classes for every kind of workload."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import reverse

from billing.console import MeteredAdmin
from environments.catalog.models import Template
from environments.workloads import panels, pods_page  # noqa: F401 (they register themselves)
from environments.workloads.models import Workload
from kimo.console.display import link
from kimo.console.forms import CreateInProjectForm, SelectField
from kimo.core import crypto

START_SAMPLE_SIZE = 100


class WorkloadCreation(CreateInProjectForm):
    template = SelectField()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        ready = self.organization.templates.filter(state=Template.State.READY).order_by("name")
        names = list(ready.values_list("name", "name"))
        self.set_choices("template", [("", "Choose one" if names else "There is none yet"), *names])
        add_url = reverse("admin:catalog_template_add", query={"organization": self.organization.pk})
        self.fields["template"].help_text = f"What it runs. {link(add_url, 'Make a template')}"


class WorkloadAdmin(MeteredAdmin):
    sleeping_state = ""
    """The live state that the front page lists last, such as `paused`."""

    def start_times(self, rows: QuerySet[Any]) -> Iterable[tuple[str, timedelta]]:
        """Return "warm" or "cold", and how long the start took, for the newest rows that have started."""
        latest = rows.order_by("-created_at", "-id").values_list("warm", "created_at", "started_at")
        return [
            ("warm" if warm else "cold", started_at - created_at)
            for warm, created_at, started_at in latest[:START_SAMPLE_SIZE]
            if started_at
        ]

    @admin.display(description="")
    def open_button(self, workload: Any) -> str:
        return self.render_button("open", workload) or " "

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        """Render the page, or answer its polling with 204 if the workload still matches `?seen=`."""
        if "seen" in request.GET and request.GET["seen"] == _fingerprint(self.get_object(request, object_id)):
            return HttpResponse(status=204)
        return super().change_view(request, object_id, *args, **kwargs)

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], **kwargs: Any) -> Any:
        """Give the page of a transitional workload the fingerprint with which it polls for changes."""
        context["seen"] = kwargs["obj"].is_transitional and _fingerprint(kwargs["obj"])
        return super().render_change_form(request, context, **kwargs)


def _fingerprint(workload: Workload) -> str:
    """Return a short hash that changes whenever the workload's page should be drawn again."""
    shown = [workload.state, workload.is_transitional, workload.reason, workload.last_logs]
    return crypto.digest(repr(shown))[:16]
