"""The sidebar names only what the person can open."""

from typing import Any, NamedTuple

from django.apps import apps
from django.http import HttpRequest
from django.urls import reverse

from kimo.console.links import list_of


class Page(NamedTuple):
    title: str
    icon: str
    view: str
    goes_with: str = ""
    """The model whose readers may open it."""


GROUPS: dict[str, list[str | Page]] = {
    "": [Page("Overview", "dashboard", "admin:index")],
    "Workloads": [
        *("workspaces.Environment", "challenges.Instance", "sandboxes.Session", "runs.Run"),
        *("snapshots.Snapshot", "volumes.Volume", "catalog.Template", "pools.Pool"),
        Page("Pods", "deployed_code", "admin:pods", "workspaces.Environment"),
    ],
    "Billing": [
        Page("Spend", "bar_chart", "admin:spend", "billing.Invoice"),
        *("billing.Invoice", "billing.Credit", "payments.Charge"),
    ],
    "Tenants": ["projects.Organization", "projects.Project", "projects.Member", "projects.ApiKey"],
    "Integration": [
        *("webhooks.Event", "webhooks.Webhook", "webhooks.Delivery"),
        Page("API reference", "api", "api-docs"),
    ],
    "Staff": ["nodes.Node", "billing.Price", "auth.User", "auth.Group"],
}


def groups(request: HttpRequest, site: Any) -> list[dict[str, Any]]:
    def item(entry: str | Page) -> dict[str, Any]:
        label = entry.goes_with if isinstance(entry, Page) else entry
        admin: Any = label and site.get_model_admin(apps.get_model(label))
        if isinstance(entry, Page):
            title, icon, link = entry.title, entry.icon, reverse(entry.view)
        else:
            name = str(admin.opts.verbose_name_plural)
            title, icon, link = name[0].upper() + name[1:], admin.icon, list_of(admin.model)
        is_here = request.path == link if link == reverse("admin:index") else request.path.startswith(link)
        is_open = not admin or admin.has_view_permission(request)
        return {"title": title, "icon": icon, "link": link, "active": is_here, "has_permission": is_open}

    return [
        {"title": title, "items": [each for each in map(item, entries) if each["has_permission"]]}
        for title, entries in GROUPS.items()
    ]
