"""Turns Django's changelist into what the console's list page shows: tabs, filters, columns and rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from django.apps import apps
from django.contrib.admin.templatetags.admin_list import result_headers
from django.contrib.admin.utils import display_for_field, display_for_value, lookup_field
from django.contrib.admin.views.main import PAGE_VAR
from django.db.models import Model
from django.http import HttpRequest
from django.utils.functional import cached_property

from kimo.console.labels import label_of
from kimo.console.links import changelist_url, detail_url


class ListCell(NamedTuple):
    name: str
    label: str
    value: str


class ListRow(NamedTuple):
    instance: Model
    page: str
    cells: list[ListCell]


class Listing:
    """The parts of one page of a list."""

    def __init__(self, request: HttpRequest, changelist: Any) -> None:
        self._request, self._changelist = request, changelist

    @cached_property
    def columns(self) -> list[dict[str, Any]]:
        """Django's description of each column's header, together with the column's name."""
        headers = zip(self._changelist.list_display, result_headers(self._changelist), strict=True)
        return [{"name": name, **header} for name, header in headers]

    def rows(self) -> Iterator[ListRow]:
        for instance in self._changelist.result_list:
            cells = [
                ListCell(each["name"], each["text"], self._display(instance, each["name"]))
                for each in self.columns
            ]
            yield ListRow(instance, detail_url(instance), cells)

    def pages(self) -> list[tuple[Any, str]]:
        """Return the numbers of the nearby pages with their links, or an empty list if there is only one."""
        changelist, paginator = self._changelist, self._changelist.paginator
        numbers = paginator.get_elided_page_range(changelist.page_num) if changelist.multi_page else ()
        return [
            (each, "" if each == paginator.ELLIPSIS else changelist.get_query_string({PAGE_VAR: each}))
            for each in numbers
        ]

    def starting_point(self) -> dict[str, str] | None:
        """Return the name and URL of the list from which these rows are made, if the user may open that."""
        admin = self._changelist.model_admin
        if not admin.made_from:
            return None
        model = apps.get_model(admin.made_from)
        if not admin.admin_site.get_model_admin(model).has_view_permission(self._request):
            return None
        return {"name": str(model._meta.verbose_name_plural), "url": changelist_url(model)}

    def tabs(self) -> list[dict[str, Any]]:
        """Return the choices of the filter by state, or an empty list if there is none."""
        return next((each["choices"] for each in self._filters if each["title"] == "state"), [])

    def menus(self) -> list[dict[str, Any]]:
        """Return the other filters, each with its title, its choices, and the chosen one if not "All"."""
        return [each for each in self._filters if each["title"] != "state"]

    @cached_property
    def _filters(self) -> list[dict[str, Any]]:
        filters = []
        for spec in self._changelist.filter_specs:
            choices = list(spec.choices(self._changelist))
            chosen = next((each["display"] for each in choices[1:] if each["selected"]), "")
            filters.append({"title": spec.title, "choices": choices, "chosen": chosen})
        return filters

    def _display(self, instance: Model, name: str) -> str:
        """Return the text or HTML of one cell."""
        field, _, value = lookup_field(name, instance, self._changelist.model_admin)
        if isinstance(value, bool):
            return "Yes" if value else "No"
        if isinstance(value, Model):
            return label_of(self._request, value)
        return display_for_field(value, field, "-") if field else display_for_value(value, "-")
