"""The console's base classes for every kind of workload."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import reverse
from django.utils.html import format_html

from billing.console import MeteredAdmin
from environments.catalog.models import Template
from environments.workloads import charts, logs, panels, pods_page, resource_usage  # noqa: F401 (two register themselves)
from environments.workloads.models import Workload
from kimo.console import streams
from kimo.console.display import link
from kimo.console.forms import CreateInProjectForm
from kimo.console.inputs import SelectField
from kimo.console.links import detail_url
from kimo.console.model_admins import Tab
from kimo.core.api.deferred import DeferredResponse, stream_bytes
from kimo.core.errors import KimoError
from projects.access import Scope

START_SAMPLE_SIZE = 100
LOG_LINES = 1000


class WorkloadCreation(CreateInProjectForm):
    template = SelectField()

    def prepare(self) -> None:
        super().prepare()
        names = template_choices(self.organization.pk)
        self.set_choices("template", [("", "Choose one" if names else "There is none yet"), *names])
        add_url = reverse("admin:catalog_template_add", query={"organization": self.organization.pk})
        self.fields["template"].help_text = format_html("What it runs. {}", link(add_url, "Make a template"))


def template_choices(organization_id: str) -> list[tuple[str, str]]:
    """Return the name of each of the organization's templates that has a ready version, as choices."""
    ready = Template.objects.filter(organization=organization_id, state=Template.State.READY)
    return list(ready.order_by("name").values_list("name", "name"))


warning_checks: list[Callable[[Workload, Scope], str]] = []
"""Each returns a warning for a workload's page, or "". Apps that this one may not import add them."""


class WorkloadAdmin(MeteredAdmin):
    """Shows a workload with charts of what it uses, and has a page for its log."""

    sleeping_state = ""
    """The live state that the front page lists last, such as `paused`."""

    def get_urls(self) -> list[Any]:
        return [
            self.route("<str:pk>/logs/", "logs", self.logs_page),
            self.route("<str:pk>/logs/stream/", "log_stream", self.log_stream),
            *super().get_urls(),
        ]

    def get_tabs(self, request: HttpRequest, instance: Any) -> list[Tab]:
        return [Tab("Overview", detail_url(instance)), Tab("Logs", self.url("logs", instance.pk))]

    def list_warnings(self, request: HttpRequest, instance: Any) -> list[str]:
        scope = self.reading_scope(request)
        return [warning for check in warning_checks if (warning := check(instance, scope))]

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], **kwargs: Any) -> Any:
        """Add the charts, if the workload has a pod or has had one in the last hour."""
        try:
            history = resource_usage.read_history(kwargs["obj"])
            if history.samples or kwargs["obj"].needs_pod:
                context["charts"] = charts.build_charts(history)
        except KimoError as error:
            context |= {"charts": [], "charts_problem": error.message}
        return super().render_change_form(request, context, **kwargs)

    def render_tab(self, request: HttpRequest, workload: Any, template: str, **context: Any) -> HttpResponse:
        """Return one of the workload's pages, with its buttons, warnings and tabs at the top."""
        context |= self.header_context(request, workload) | {"state": self.state_label(workload)}
        return self.render_page(request, template, context)

    def logs_page(self, request: HttpRequest, pk: str) -> HttpResponse:
        workload = self.get_object(request, pk)
        services = [each.name for each in workload.definition.services]
        query = {"service": name} if (name := request.GET.get("service")) in services else {}
        stream_url = self.url("log_stream", pk, **query)
        return self.render_tab(
            request, workload, "console/logs.html", services=services, stream_url=stream_url, **query
        )

    def log_stream(self, request: HttpRequest, pk: str) -> HttpResponseBase:
        """Stream the end of the workload's log, and then each new line."""
        service = request.GET.get("service", "")

        def respond(workload: Workload) -> HttpResponseBase:
            logs.read(workload, 1, service)  # This raises any error before the status is sent.

            async def stream() -> HttpResponseBase:
                return stream_bytes(logs.follow(workload, LOG_LINES, service))

            return DeferredResponse(stream)

        return streams.serve(self, request, pk, respond)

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
        return self.render_button("open", workload)
