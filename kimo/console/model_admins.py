"""The base classes of model admins. Their pages show state and offer actions; no form edits a row."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.views.main import PAGE_VAR
from django.core.exceptions import PermissionDenied
from django.db.models import Model, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils.html import format_html

from kimo.console.actions import Action
from kimo.console.display import state_badge
from kimo.console.filters import OrganizationFilter, StateFilter
from kimo.console.forms import ActionResult, CreateForm, OneTimeSecret
from kimo.console.links import changelist_url, detail_url
from kimo.console.paging import LookaheadPaginator
from kimo.console.permissions import ScopedAdmin, get_user_scope, scope_of
from kimo.core.db.state_machine import StateMachine
from kimo.core.errors import KimoError
from projects.access import MinRole, Scope
from projects.models import Organization

TRACE_LENGTH = 50


class ConsoleAdmin(ScopedAdmin):
    create_form: type[CreateForm] | None = None
    created_by = MinRole.STAFF
    bulk_actions: Sequence[str] = ()
    fields_seen_by: Mapping[str, MinRole] = {}
    """The fields of an object's page that need a higher role than the page does."""
    problem_filter: Any = None
    """A subclass's method that returns the condition for rows that need attention."""

    ordering = ["-created_at"]
    change_form_template = "console/object.html"
    change_list_template = "console/list.html"
    list_per_page = 50
    list_disable_select_all = True
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER

    def has_add_permission(self, request: HttpRequest) -> bool:
        return bool(self.create_form) and not self.scope(request, self.created_by, "add").is_empty

    def has_change_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False  # So Django shows all of `fields` as read-only.

    def has_delete_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False

    def describe_problem(self, instance: Any) -> tuple[str, str]:
        """Return the state to show for a row that needs attention, and the reason."""
        return "stuck" if instance.is_transitional else instance.state, instance.reason

    def optional_fields(self, instance: Any) -> dict[str, object]:
        """Return a value for each optional field. The object's page leaves out those whose value is false."""
        return {}

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        scope, organization_id = self.reading_scope(request), getattr(obj, "organization_id", obj.pk)
        hidden = (
            name for name, role in self.fields_seen_by.items() if not scope.has_role(role, organization_id)
        )
        optional = self.optional_fields(obj) | dict.fromkeys(hidden)
        return [row for row in super().get_fields(request, obj) if optional.get(str(row), True)]

    def get_paginator(self, request: HttpRequest, queryset: Any, per_page: int, *_: Any, **__: Any) -> Any:
        return LookaheadPaginator(queryset, per_page, request.GET.get(PAGE_VAR, ""))

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        """Return the list's columns, without `organization` for a user who can see only one."""
        scope = self.reading_scope(request)
        is_in_one = not scope.staff and len(scope.grants) == 1
        return [name for name in self.list_display if not (name == "organization" and is_in_one)]

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        """Show or submit the creation form. On success, show a new secret or redirect to the result."""
        if not (self.create_form and self.has_add_permission(request)):
            raise PermissionDenied
        user_scope = self.scope(request, self.created_by, "add")
        organizations = list(
            user_scope.restrict(Organization.objects.filter(deleted_at=None).order_by("name"))
        )
        organization = _choose_organization(organizations, request)
        scope = user_scope.in_organization(organization.pk)
        data = request.POST if request.method == "POST" else None
        form = self.create_form(data, scope, organization)
        result = form.submit(form.create)
        if result and not isinstance(result, OneTimeSecret):
            return redirect(_url_of(result))
        context = {"form": form, "secret": result, "organizations": organizations}
        return self._render(request, "console/create.html", f"New {self.opts.verbose_name}", context)

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        if request.method == "POST":  # Given `_saveasnew`, Django would let whoever may add save a blank row.
            raise PermissionDenied
        return super().change_view(request, object_id, *args, **kwargs)

    def get_actions_detail(self, request: HttpRequest, object_id: str) -> list[Any]:
        """Return the buttons that the user may press and that apply to the object in its current state."""
        instance = self.get_object(request, object_id)

        def is_offered(action: Action) -> bool:
            return action.when(instance) and self._may_act(
                instance, action, self._acting_scope(request, action)
            )

        return [
            each for each in super().get_actions_detail(request, object_id) if is_offered(each.method.action)
        ]

    def action_view(
        self, request: HttpRequest, object_id: str, action: Action, perform: Callable[..., ActionResult]
    ) -> HttpResponse:
        """Show or submit the action's dialog. After an error it stays open, with what was typed."""
        instance, scope = self.get_object(request, object_id), self._acting_scope(request, action)
        if not self._may_act(instance, action, scope):
            raise PermissionDenied
        if request.method == "POST":
            form = action.form(request.POST)
        elif "HX-Request" in request.headers:
            form = action.form(initial=action.form.initial_for(instance))
        else:
            return redirect(detail_url(instance))
        result = form.submit(partial(perform, self, instance, scope))
        if form.is_valid() and not isinstance(result, OneTimeSecret):
            return HttpResponse(headers={"HX-Redirect": _url_of(result or instance)})
        context = {"action": action, "instance": instance, "form": form, "secret": result}
        return render(request, "console/dialog.html", context)

    def render_button(self, name: str, instance: Model) -> str:
        """Return the named action's button for a row of a list, or "" if the action does not apply."""
        action = getattr(self, name).action
        if not action.when(instance):
            return ""
        url = reverse(f"admin:{self.opts.app_label}_{self.opts.model_name}_{name}", args=[instance.pk])
        html = '<a class="kimo-button small" href="{0}" hx-get="{0}" hx-target="#modal-content">{1}</a>'
        return format_html(html, url, action.label)

    def get_actions(self, request: HttpRequest) -> dict[str, Any]:
        """Return the bulk actions that the user may run, in the form that Django takes."""
        actions = {name: getattr(self, name).action for name in self.bulk_actions}
        return {
            name: (partial(ConsoleAdmin.bulk_view, name=name), name, action.label)
            for name, action in actions.items()
            if not self._acting_scope(request, action).is_empty
        }

    def bulk_view(self, request: HttpRequest, selected: QuerySet[Any], name: str) -> HttpResponse | None:
        """Ask to confirm the named action on the eligible rows. Once confirmed, run it and return None."""
        button = getattr(self, name)
        scope = self._acting_scope(request, button.action)
        allowed = selected.filter(pk__in=self.rows(scope).values("pk"))[: self.list_max_show_all]
        chosen = [each for each in allowed if button.action.when(each) and button.action.allows(each, scope)]
        if "confirmed" not in request.POST:
            context = {"action": button.action, "name": name, "chosen": chosen}
            return self._render(request, "console/bulk.html", button.action.label, context)
        done = 0
        for instance in chosen:
            try:
                button.perform(self, instance, scope)
                done += 1
            except KimoError as error:
                messages.error(request, f"{instance}: {error.message}")
        messages.success(request, f"{button.action.label}: done for {done} of {len(chosen)}.")
        return None

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        """Show the list, with the choices of its state filter as tabs."""
        response = super().changelist_view(request, extra_context)
        if listing := (getattr(response, "context_data", None) or {}).get("cl"):
            tabs = [each.choices(listing) for each in listing.filter_specs if each.title == "state"]
            response.context_data["tabs"] = list(*tabs)
        return response

    def _may_act(self, instance: Model, action: Action, scope: Scope) -> bool:
        """Return whether the user, whose scope for the action this is, may use it on the object."""
        is_visible = scope.staff or self.rows(scope).filter(pk=instance.pk).exists()
        return is_visible and action.allows(instance, scope)

    def _acting_scope(self, request: HttpRequest, action: Action) -> Scope:
        """Return the scope in which the user may run the action."""
        if action.permission:
            return scope_of(request, action.by, action.permission)
        return self.scope(request, action.by, "change")

    def _render(self, request: HttpRequest, template: str, title: str, context: Any) -> HttpResponse:
        shared = {"title": title, "opts": self.opts, "back": changelist_url(self.model), "admin": self}
        return render(request, template, {**self.admin_site.each_context(request), **shared, **context})


class StateMachineAdmin(ConsoleAdmin):
    change_form_outer_after_template = "console/trace.html"
    list_filter: list[Any] = [StateFilter, OrganizationFilter]

    @admin.display(description="State", ordering="state")
    def state_label(self, instance: StateMachine) -> str:
        return state_badge(instance.state)

    def page_context(self, request: HttpRequest, instance: Any) -> dict[str, Any]:
        """Return what a subclass's template needs to show more on the object's page."""
        return {}

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], **kwargs: Any) -> Any:
        context |= self.page_context(request, kwargs["obj"])
        context["trace"] = list(kwargs["obj"].trace.reverse()[:TRACE_LENGTH])[::-1]
        return super().render_change_form(request, context, **kwargs)


def console_admins() -> list[ConsoleAdmin]:
    site: Any = admin.site
    return [each for each in site.model_admins() if isinstance(each, ConsoleAdmin)]


def _choose_organization(organizations: list[Organization], request: HttpRequest) -> Organization:
    """Return the organization that the URL names, or else preferably one of the user's. Raises Http404."""
    if requested_id := request.GET.get("organization"):
        organizations = [each for each in organizations if each.pk == requested_id]
    if not organizations:
        raise Http404
    return min(organizations, key=lambda each: each.pk not in get_user_scope(request).organization_ids)


def _url_of(result: ActionResult) -> str:
    return detail_url(result) if isinstance(result, Model) else str(result)
