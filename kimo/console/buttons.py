"""Serves a model admin's buttons: their URLs, their dialogs, and running them on one object or on several."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db.models import Model
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.template.loader import render_to_string
from django.urls import path, reverse
from django.utils.http import url_has_allowed_host_and_scheme

from kimo.console import submissions
from kimo.console.actions import Action, Button
from kimo.console.forms import SettingsForm
from kimo.console.links import changelist_url, detail_url
from kimo.console.permissions import ScopedAdmin
from kimo.console.results import ActionResult, FormOutcome, Notice
from kimo.console.scopes import forget_user_scope, scope_of
from kimo.core.errors import KimoError
from projects.access import Scope, get_workload_id
from projects.lifecycle import record_staff_entry

SELECTION_FIELD = "selected"


class OfferedButton(NamedTuple):
    action: Action
    url: str


class ButtonAdmin(ScopedAdmin):
    """A model admin whose attributes of type Button can be pressed. The three lists say where they show."""

    buttons: Sequence[str] = ()
    """The buttons at the top of an object's page."""
    more_buttons: Sequence[str] = ()
    """The buttons in that page's menu "More"."""
    bulk_buttons: Sequence[str] = ()
    """The buttons that act on the selected rows of the list."""

    @classmethod
    def add_button(cls, name: str, button: Button, *, in_menu: bool = False) -> None:
        """Add a button to this admin's pages, from an app that this admin's own app may not import."""
        setattr(cls, name, button)
        if in_menu:
            cls.more_buttons = [name, *cls.more_buttons]
        else:
            cls.buttons = [name, *cls.buttons]

    def all_buttons(self) -> dict[str, Button]:
        attributes = {name: getattr(type(self), name) for name in dir(type(self))}
        return {name: each for name, each in attributes.items() if isinstance(each, Button)}

    def get_urls(self) -> list[Any]:
        routes = [
            *(
                self.route(f"bulk/{name}/", f"bulk_{name}", self.bulk_view, name)
                for name in self.bulk_buttons
            ),
            *(self.route(f"<str:pk>/{name}/", name, self.button_view, name) for name in self.all_buttons()),
        ]
        # Django's pages to delete a row and to show its history are left out.
        unused = ("_delete", "_history")
        return routes + [each for each in super().get_urls() if not (each.name or "").endswith(unused)]

    def route(self, pattern: str, url_name: str, view: Callable[..., Any], name: str = "") -> Any:
        """Return a URL pattern below the admin's list, for a view that needs a login and is given `name`."""
        guarded = self.admin_site.admin_view(view)
        full_name = f"{self.opts.app_label}_{self.opts.model_name}_{url_name}"
        return path(pattern, guarded, {"name": name} if name else {}, name=full_name)

    def url(self, name: str, *args: Any, **query: Any) -> str:
        """Return the URL of one of this admin's routes, such as "add" or a button's name."""
        return reverse(f"admin:{self.opts.app_label}_{self.opts.model_name}_{name}", args=args, query=query)

    def offer(self, request: HttpRequest, instance: Model, names: Sequence[str]) -> list[OfferedButton]:
        """Return those of the named buttons that the user may press, and that apply to the object now."""
        actions = {name: getattr(self, name).action for name in names}
        return [
            OfferedButton(action, self.url(name, instance.pk))
            for name, action in actions.items()
            if action.when(instance) and self.may_act(request, instance, action)
        ]

    def offer_in_bulk(self, request: HttpRequest) -> list[OfferedButton]:
        """Return the buttons that the user may press for the selected rows."""
        actions = {name: getattr(self, name).action for name in self.bulk_buttons}
        return [
            OfferedButton(action, self.url(f"bulk_{name}"))
            for name, action in actions.items()
            if not self.acting_scope(request, action).is_empty
        ]

    def render_button(self, name: str, instance: Model) -> str:
        """Return the named button for a row of a table, or "" if it does not apply to the object."""
        action = getattr(self, name).action
        if not action.when(instance):
            return ""
        context = {"button": OfferedButton(action, self.url(name, instance.pk)), "small": True}
        return render_to_string("console/button.html", context)

    def acting_scope(self, request: HttpRequest, action: Action) -> Scope:
        """Return the scope in which the user may run the action."""
        role = max(action.by, self.seen_by)  # Staff who may only view must not act through a lesser role.
        if action.permission:
            return scope_of(request, role, action.permission)
        return self.scope(request, role, "change")

    def may_act(self, request: HttpRequest, instance: Model, action: Action) -> bool:
        """Return whether the user may run the action on the object, whatever state that is in."""
        scope = self.acting_scope(request, action)
        # A page asks for each of its buttons, and most of them have the same scope.
        seen = request.__dict__.setdefault("visible_rows", {})
        if (key := (scope, self.model, instance.pk)) not in seen:
            seen[key] = scope.staff or self.rows(scope).filter(pk=instance.pk).exists()
        return seen[key] and action.allows(instance, scope)

    def button_view(self, request: HttpRequest, pk: str, name: str) -> HttpResponse:
        """Show or submit a button's dialog. After an error it stays open, with what was typed."""
        if first := submissions.find_outcome(request):  # The object may be gone, because of this very form.
            return self._show_outcome(request, first, pk)
        button, instance = getattr(self, name), self.get_object(request, pk)
        action = button.action
        if not self.may_act(request, instance, action):
            raise PermissionDenied
        if request.method != "POST" and "HX-Request" not in request.headers:
            return redirect(detail_url(instance))
        scope = self.acting_scope(request, action)
        form = action.form(request.POST if request.method == "POST" else None, scope, instance)
        context = {"action": action, "instance": instance, "token": submissions.get_token(request)}
        if not action.when(instance):
            return render(request, "console/dialog.html", context | {"refusal": _explain_refusal(instance)})

        def perform(**fields: Any) -> ActionResult:
            if isinstance(form, SettingsForm) and not form.has_changed():
                return Notice.warning("Nothing was changed, because the form was as before.")
            return button.perform(self, instance, scope, **fields)

        if outcome := submissions.submit_form(request, form, perform, repeatable=action.repeatable):
            return self._show_outcome(request, outcome, pk)
        context |= {"form": form, "question": action.question_for(instance)}
        return render(request, "console/dialog.html", context)

    def bulk_view(self, request: HttpRequest, name: str) -> HttpResponse:
        """Ask to confirm a button for the selected rows, and then run it on each that it applies to."""
        button = getattr(self, name)
        action, scope = button.action, self.acting_scope(request, button.action)
        if scope.is_empty:
            raise PermissionDenied
        if request.method != "POST":
            return redirect(changelist_url(self.model))
        ids = {self.opts.pk.to_python(each) for each in request.POST.getlist(SELECTION_FIELD)}
        selected = list(self.rows(scope).filter(pk__in=ids).order_by("-created_at")[: self.list_max_show_all])
        chosen = [each for each in selected if action.when(each) and action.allows(each, scope)]
        if "confirmed" not in request.POST:
            context = {"action": action, "opts": self.opts, "token": submissions.get_token(request)}
            context |= {"chosen": [(each, action.question_for(each)) for each in chosen]}
            return render(request, "console/bulk.html", context | {"skipped": len(ids) - len(chosen)})
        done = 0
        for instance in chosen:
            try:
                done += self._perform_on_row(request, button, instance, scope)
            except KimoError as error:
                messages.error(request, f"{instance}: {error.message}")
        level = messages.SUCCESS if done == len(ids) else messages.WARNING
        outcome = FormOutcome(message=f"{action.label}: done for {done} of {len(ids)}.", level=level)
        return self._show_outcome(request, outcome)

    def _perform_on_row(self, request: HttpRequest, button: Button, instance: Model, scope: Scope) -> bool:
        """Run the button on one selected row, and return whether it did all that was asked."""
        record_staff_entry(scope, get_workload_id(instance))
        perform = partial(button.perform, self, instance, scope)
        outcome = submissions.submit_once(request, lambda: FormOutcome.of(perform()), str(instance.pk))
        if outcome.level != messages.SUCCESS:
            messages.add_message(request, outcome.level, f"{instance}: {outcome.message}")
        return outcome.level == messages.SUCCESS

    def _show_outcome(self, request: HttpRequest, outcome: FormOutcome, pk: str = "") -> HttpResponse:
        """Show a new secret in the dialog, or else have the browser load the next page."""
        if outcome.secret:
            return render(request, "console/dialog.html", {"secret": outcome.secret})
        if outcome.message:
            messages.add_message(request, outcome.level, outcome.message)
        return HttpResponse(headers={"HX-Redirect": outcome.url or self._find_origin(request, pk)})

    def _find_origin(self, request: HttpRequest, pk: str) -> str:
        """Return the page on which the button was pressed, or the nearest one if the user has lost that."""
        forget_user_scope(request)
        if not self.has_view_permission(request):
            return reverse("admin:index")
        fallback = self.url("change", pk) if pk else changelist_url(self.model)
        origin = request.headers.get("HX-Current-URL", "")
        if not url_has_allowed_host_and_scheme(origin, request.get_host()):
            origin = fallback
        address = urlsplit(origin)
        is_own_page = pk and address.path.startswith(fallback.removesuffix("change/"))
        if is_own_page and not self.get_queryset(request).filter(pk=pk).exists():
            return changelist_url(self.model)
        return address._replace(fragment="").geturl()


def _explain_refusal(instance: Model) -> str:
    """Return why a button that a page still shows no longer applies to the object."""
    state = str(getattr(instance, "state", "")).replace("_", " ")
    now = f", and is {state} now" if state else ""
    return f"Nothing was done. It has changed since the page was shown{now}, so this no longer applies."
