from django import forms
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from environments.runtime.workloads import RuntimeUnavailable
from environments.workloads import kinds
from environments.workloads.pod_list import Entry, read_pods
from kimo.console import sidebar
from kimo.console.forms import Choice, Text
from kimo.console.permissions import Who, scope_of
from projects.access import UserScope


class Choices(forms.Form):
    q = Text(label="Search", required=False)
    kind = Choice(
        choices=lambda: [("", "All"), *((kind, kind.capitalize()) for kind in (*kinds.registry, "template"))],
        required=False,
    )
    ready = Choice(choices=[("", "All"), ("yes", "Yes"), ("no", "No")], required=False)

    def admit(self, entry: Entry) -> bool:
        pod, owner, chosen = entry.pod, entry.owner, self.cleaned_data
        words = [pod.name, pod.ref.owner.id, pod.node, *([owner.name, owner.project_name] if owner else [])]
        return (
            any(chosen["q"].casefold() in word.casefold() for word in words)
            and chosen["kind"] in ("", pod.ref.owner.kind)
            and chosen["ready"] in ("", "yes" if pod.serving else "no")
        )


def pods_page(request: HttpRequest) -> HttpResponse:
    if (scope := _scope(request)).is_empty:
        raise PermissionDenied
    context = {**admin.site.each_context(request), "title": "Pods", "form": (form := Choices(request.GET))}
    try:
        entries = read_pods(helpers=True) if form.is_valid() else []
        visible = (
            each for each in entries if scope.covers(each.owner.organization if each.owner else "", "")
        )
        context["entries"] = list(filter(form.admit, visible))
    except RuntimeUnavailable as outage:
        context["outage"] = outage.message
    return render(request, "console/pods.html", context)


def _scope(request: HttpRequest) -> UserScope:
    """Return whose pods the visitor may see. Staff see all if they may read the first kind of workload."""
    opts = next(iter(kinds.registry.values())).rows.model._meta
    return scope_of(
        request, Who.MEMBER, *(f"{opts.app_label}.{verb}_{opts.model_name}" for verb in ("view", "change"))
    )


sidebar.pages.append(
    sidebar.Page(
        "Pods",
        "deployed_code",
        ("Workloads", 90),
        "admin:pods",
        pods_page,
        lambda request: not _scope(request).is_empty,
    )
)
