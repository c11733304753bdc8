"""What the console shows alike of every kind of workload."""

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
from kimo.console.forms import Choice, ProjectCreation
from kimo.core import crypto

STARTS_IN_A_SAMPLE = 100


class WorkloadCreation(ProjectCreation):
    template = Choice()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        ready = self.organization.templates.filter(state=Template.State.READY).order_by("name")
        names = list(ready.values_list("name", "name"))
        self.offer("template", [("", "Choose one" if names else "There is none yet"), *names])
        make_one = reverse("admin:catalog_template_add", query={"organization": self.organization.pk})
        self.fields["template"].help_text = f"What it runs. {link(make_one, 'Make a template')}"


class WorkloadAdmin(MeteredAdmin):
    resting_state = ""

    def start_times(self, rows: QuerySet[Any]) -> Iterable[tuple[str, timedelta]]:
        """How the latest were started, and how long each took."""
        latest = rows.order_by("-created_at", "-id").values_list("warm", "created_at", "started_at")
        return [
            ("warm" if warm else "cold", started_at - created_at)
            for warm, created_at, started_at in latest[:STARTS_IN_A_SAMPLE]
            if started_at
        ]

    @admin.display(description="")
    def open_button(self, workload: Any) -> str:
        return self.button("open", workload) or " "

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        """The page of one that is on its way keeps asking, and is drawn again when there is news."""
        if "seen" in request.GET and request.GET["seen"] == _news(self.get_object(request, object_id)):
            return HttpResponse(status=204)
        return super().change_view(request, object_id, *args, **kwargs)

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], **kwargs: Any) -> Any:
        context["seen"] = kwargs["obj"].is_transitional and _news(kwargs["obj"])
        return super().render_change_form(request, context, **kwargs)


def _news(workload: Workload) -> str:
    return crypto.digest(
        repr([workload.state, workload.is_transitional, workload.reason, workload.last_logs])
    )[:16]
