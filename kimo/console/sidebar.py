"""The sidebar, which lists the model admins and the registered pages that the user may open."""

from collections.abc import Callable
from typing import Any, NamedTuple

from django.http import HttpRequest, HttpResponse
from django.urls import reverse
from django.utils.text import capfirst

from kimo.console.links import changelist_url

GROUPS = ("", "Workloads", "Billing", "Tenants", "Integration", "Staff")


class SidebarPage(NamedTuple):
    """A page of the console that is not a model's list."""

    title: str
    icon: str
    sidebar: tuple[str, int]
    """Its group, and its position in that."""
    url_name: str
    view: Callable[[HttpRequest], HttpResponse] | None = None
    """The site serves it under the last part of `url_name`."""
    is_visible: Callable[[Any], bool] = lambda request: True


pages = [
    SidebarPage("Overview", "dashboard", ("", 0), "admin:index"),
    SidebarPage(
        "Two-factor login",
        "shield_lock",
        ("Tenants", 50),
        "mfa_index",
        is_visible=lambda request: request.user.has_usable_password(),
    ),
    SidebarPage("API reference", "api", ("Integration", 90), "api-docs"),
]


def groups(request: HttpRequest, admins: list[Any]) -> list[dict[str, Any]]:
    """Return the sidebar as Unfold takes it."""
    entries = [
        (each.sidebar, each.title, each.icon, reverse(each.url_name))
        for each in pages
        if each.is_visible(request)
    ]
    for admin in admins:
        if admin.has_view_permission(request):
            title = capfirst(admin.opts.verbose_name_plural)
            entries.append((admin.sidebar, title, admin.icon, changelist_url(admin.model)))

    def item(title: str, icon: str, link: str) -> dict[str, Any]:
        is_here = request.path == link if link == reverse("admin:index") else request.path.startswith(link)
        return {"title": title, "icon": icon, "link": link, "active": is_here, "has_permission": True}

    entries.sort(key=lambda entry: entry[0])
    return [
        {"title": group, "items": [item(*rest) for place, *rest in entries if place[0] == group]}
        for group in GROUPS
    ]
