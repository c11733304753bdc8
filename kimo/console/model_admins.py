"""The base classes of model admins. Their pages show state and offer actions; no form edits a row."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import Model, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from kimo.console import submissions
from kimo.console.buttons import ButtonAdmin
from kimo.console.display import state_badge
from kimo.console.filters import OrganizationFilter, StateFilter
from kimo.console.forms import CreateForm
from kimo.console.labels import label_of
from kimo.console.links import changelist_url
from kimo.core.db.state_machine import StateMachine
from projects.access import MinRole
from projects.models import Organization

TRACE_LENGTH = 50


class Tab(NamedTuple):
    label: str
    url: str


class ConsoleAdmin(ButtonAdmin):
    create_form: type[CreateForm] | None = None
    other_create_forms: Mapping[str, tuple[str, type[CreateForm]]] = {}
    """Further ways to create an object, by the last part of their URL, each with its label."""
    created_by = MinRole.STAFF
    fields_seen_by: Mapping[str, MinRole] = {}
    """The fields of an object's page that need a higher role than the page does."""
    problem_filter: Any = None
    """A subclass's method that returns the condition for rows that need attention."""
    sections: list[str] = []
    """The templates that an object's page shows below its fields."""

    ordering = ["-created_at"]
    change_form_template = "console/object.html"

    def has_add_permission(self, request: HttpRequest) -> bool:
        return bool(self.create_form) and not self.scope(request, self.created_by, "add").is_empty

    def has_change_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False  # So Django shows all of `fields` as read-only.

    def has_delete_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False

    def describe_problem(self, instance: Any) -> tuple[str, str]:
        """Return the state to show for a row that needs attention, and the reason."""
        return "stuck" if instance.is_transitional else instance.state, instance.reason

    def list_warnings(self, request: HttpRequest, instance: Any) -> list[str]:
        """Return the warnings to show at the top of the object's pages."""
        return []

    def get_tabs(self, request: HttpRequest, instance: Any) -> list[Tab]:
        """Return the object's pages, if it has more than one."""
        return []

    def optional_fields(self, instance: Any) -> dict[str, object]:
        """Return a value for each optional field. The object's page leaves out those whose value is false."""
        return {}

    def page_context(self, request: HttpRequest, instance: Any) -> dict[str, Any]:
        """Return what the templates in `sections` need."""
        return {}

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        scope, organization_id = self.reading_scope(request), getattr(obj, "organization_id", obj.pk)
        hidden = (
            name for name, role in self.fields_seen_by.items() if not scope.has_role(role, organization_id)
        )
        optional = self.optional_fields(obj) | dict.fromkeys(hidden)
        return [row for row in super().get_fields(request, obj) if optional.get(str(row), True)]

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        """Return the list's columns, without `organization` for a user who can see only one."""
        scope = self.reading_scope(request)
        is_in_one = not scope.staff and len(scope.grants) == 1
        return [name for name in self.list_display if not (name == "organization" and is_in_one)]

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        """Search as usual, and take a template's `name@sha256:…` as its name and its digest."""
        return super().get_search_results(request, queryset, search_term.replace("@sha256:", " sha256:"))

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return super().changelist_view(request, {"bulk_buttons": self.offer_in_bulk(request)})

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        if request.method == "POST":  # Given `_saveasnew`, Django would let whoever may add save a blank row.
            raise PermissionDenied
        return super().change_view(request, object_id, *args, **kwargs)

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], **kwargs: Any) -> Any:
        context |= self.header_context(request, kwargs["obj"]) | self.page_context(request, kwargs["obj"])
        return super().render_change_form(request, context | {"sections": self.sections}, **kwargs)

    def header_context(self, request: HttpRequest, instance: Any) -> dict[str, Any]:
        """Return what each of an object's pages shows at its top: buttons, warnings and tabs."""
        return {
            "original": instance,
            "title": label_of(request, instance),
            "subtitle": None,
            "buttons": self.offer(request, instance, self.buttons),
            "more_buttons": self.offer(request, instance, self.more_buttons),
            "warnings": self.list_warnings(request, instance),
            "tabs": self.get_tabs(request, instance),
        }

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        """Show or submit the creation form. On success, show a new secret or redirect to the result."""
        if not self.create_form:
            raise PermissionDenied
        return self._serve_create_form(request, f"New {self.opts.verbose_name}", self.create_form)

    def other_add_view(self, request: HttpRequest, name: str) -> HttpResponse:
        return self._serve_create_form(request, *self.other_create_forms[name])

    def other_ways_to_add(self) -> list[tuple[str, str]]:
        """Return the label and the URL of each of `other_create_forms`."""
        return [(label, self.url(f"add_{name}")) for name, (label, _) in self.other_create_forms.items()]

    def get_urls(self) -> list[Any]:
        others = (
            self.route(f"add/{name}/", f"add_{name}", self.other_add_view, name)
            for name in self.other_create_forms
        )
        return [*others, *super().get_urls()]

    def _serve_create_form(
        self, request: HttpRequest, title: str, form_class: type[CreateForm]
    ) -> HttpResponse:
        """Show or submit a creation form, with a list of organizations if the user has several."""
        if not self.has_add_permission(request):
            raise PermissionDenied
        scope = self.scope(request, self.created_by, "add")
        organizations = scope.restrict(Organization.objects.filter(deleted_at=None)).order_by("name", "pk")
        organization = _find_chosen_organization(request, organizations)
        scope = scope.in_organization(organization.pk) if organization else scope
        form = form_class(request.POST if request.method == "POST" else None, scope, organization)
        # A link may preselect a choice. It may not fill in text, which could be a command or an address.
        form.initial.update(
            {name: request.GET[name] for name in form.dependent_fields if name in request.GET}
        )
        is_ready = bool(organization) or not form.is_in_an_organization
        outcome = submissions.find_outcome(request)
        if is_ready and not outcome:
            outcome = submissions.submit_form(request, form, form.create)
        if outcome and not outcome.secret:
            if outcome.message:
                messages.add_message(request, outcome.level, outcome.message)
            return redirect(outcome.url or changelist_url(self.model))
        context = {
            "form": form,
            "secret": outcome and outcome.secret,
            "token": submissions.get_token(request),
            "organization": organization,
            "organizations": [(each.pk, label_of(request, each)) for each in organizations],
        }
        return self.render_page(request, "console/create.html", {"title": title, **context})

    def render_page(self, request: HttpRequest, template: str, context: dict[str, Any]) -> HttpResponse:
        """Return one of this admin's own pages, within the console's frame."""
        shared = {"opts": self.opts, "back": changelist_url(self.model), "admin": self}
        return render(request, template, {**self.admin_site.each_context(request), **shared, **context})


class StateMachineAdmin(ConsoleAdmin):
    sections = ["console/trace.html"]
    list_filter: list[Any] = [StateFilter, OrganizationFilter]

    @admin.display(description="State", ordering="state")
    def state_label(self, instance: StateMachine) -> str:
        return state_badge(instance.state)

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], **kwargs: Any) -> Any:
        context["trace"] = list(kwargs["obj"].trace.reverse()[:TRACE_LENGTH])[::-1]
        return super().render_change_form(request, context, **kwargs)


def console_admins() -> list[ConsoleAdmin]:
    site: Any = admin.site
    return [each for each in site.model_admins() if isinstance(each, ConsoleAdmin)]


def _find_chosen_organization(request: HttpRequest, organizations: QuerySet[Any]) -> Organization | None:
    """Return the organization that the form or URL names, else the only one, else None. Raises Http404."""
    if not (chosen_id := request.POST.get("organization", request.GET.get("organization"))):
        return organizations[0] if len(organizations) == 1 else None
    if chosen := next((each for each in organizations if each.pk == chosen_id), None):
        return chosen
    raise Http404
