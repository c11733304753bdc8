"""The front page, made of the panels that apps register in their `admin` modules. It never calls the runtime.

A panel's queries read only what is live, or a fixed number of the latest rows.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import QuerySet
from django.http import HttpRequest
from django.template.loader import render_to_string
from django.utils import timezone

from kimo.console.display import state_badge
from kimo.console.filters import ATTENTION, StateFilter
from kimo.console.labels import label_of
from kimo.console.links import changelist_url, detail_url
from kimo.console.model_admins import ConsoleAdmin, console_admins
from projects.access import Scope

MAX_PROBLEMS_PER_MODEL = 4
PLACES = ("organization", "project")
UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


VisibleAdmins = Mapping[Any, Scope]
"""The model admins whose rows the user may read, each with the scope of those rows."""


class Panel(NamedTuple):
    templates: Mapping[str, str]
    """Its template for each area in which it shows: `actions`, `tiles`, `main` or `side`."""
    position: int
    get_context: Callable[[HttpRequest, VisibleAdmins], dict[str, Any] | None]
    """Returns the templates' context, or None if the user is not shown this panel."""


panels: list[Panel] = []


def panel(position: int, **templates: str) -> Callable[[Any], Any]:
    """Register the decorated function as the `get_context` of a panel. Lower positions come first."""

    def register(get_context: Any) -> Any:
        panels.append(Panel(templates, position, get_context))
        return get_context

    return register


class PanelRow(NamedTuple):
    """One object in a panel that lists objects of several models."""

    request: HttpRequest
    admin: Any
    instance: Any
    state: str
    detail: str = ""

    @property
    def page(self) -> str:
        return detail_url(self.instance)

    @property
    def place(self) -> str:
        """Return "organization / project", as far as the admin's list joins those tables."""
        joined = self.admin.list_select_related or ()
        return " / ".join(
            label_of(self.request, getattr(self.instance, each)) for each in PLACES if each in joined
        )

    @property
    def pill(self) -> str:
        return state_badge(self.state)

    @property
    def since(self) -> datetime:
        """Return when the object last changed state, or when it was created if it has no state."""
        return getattr(self.instance, "changed_at", self.instance.created_at)

    @property
    def age(self) -> str:
        """Return the time since the last change in its largest whole unit, such as "3 h"."""
        seconds = max((timezone.now() - self.since).total_seconds(), 0)
        return next((f"{seconds // size:.0f} {unit}" for unit, size in UNITS if seconds >= size), "now")

    @property
    def button(self) -> str:
        return self.admin.open_button(self.instance)


def build_context(request: HttpRequest) -> dict[str, Any]:
    """Return the page's context: for each area the HTML of its panels."""
    scopes = ((admin, admin.reading_scope(request)) for admin in console_admins())
    visible = {admin: scope for admin, scope in scopes if not scope.is_empty}
    areas = defaultdict(list)
    for each in sorted(panels, key=lambda each: each.position):
        if (context := each.get_context(request, visible)) is not None:
            for area, template in each.templates.items():
                areas[area].append(render_to_string(template, context))
    return dict(areas)


def latest_first(admin: ConsoleAdmin, scope: Scope) -> QuerySet[Any]:
    """Return the admin's rows in the scope, the most recently changed first."""
    # Not by an indexed column: PostgreSQL might walk that index through all of history.
    order = "-changed_at" if hasattr(admin.model, "changed_at") else "-created_at"
    return admin.rows(scope).select_related(*admin.list_select_related or [None]).order_by(order)


@panel(10, main="console/front/problems.html")
def _problems_panel(request: HttpRequest, visible: VisibleAdmins) -> dict[str, Any]:
    """Return the context of the panel of objects that need attention: a few of each model, and links."""
    rows, more = [], {}
    for admin, scope in visible.items():
        if admin.problem_filter:
            matching = latest_first(admin, scope).filter(admin.problem_filter())
            shown = matching[:MAX_PROBLEMS_PER_MODEL]
            rows += [PanelRow(request, admin, each, *admin.describe_problem(each)) for each in shown]
            if len(shown) == MAX_PROBLEMS_PER_MODEL and (rest := matching.count() - len(shown)):
                noun = admin.opts.verbose_name_plural if rest > 1 else admin.opts.verbose_name
                only = {"state": ATTENTION} if StateFilter in admin.list_filter else {}
                more[f"{rest} more {noun}"] = changelist_url(admin.model, **only)
    return {"problems": sorted(rows, key=lambda row: row.since, reverse=True), "more_problems": more}
