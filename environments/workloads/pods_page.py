from django import forms
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from environments.runtime.workloads import RuntimeUnavailable
from environments.workloads import kinds
from environments.workloads.pod_list import PodEntry, read_pods
from kimo.console import sidebar
from kimo.console.forms import SelectField, TextField
from kimo.console.scopes import scope_of
from projects.access import MinRole, Scope


class PodFilterForm(forms.Form):
    q = TextField(label="Search", required=False)
    kind = SelectField(
        choices=lambda: [("", "All"), *((kind, kind.capitalize()) for kind in (*kinds.registry, "template"))],
        required=False,
    )
    ready = SelectField(choices=[("", "All"), ("yes", "Yes"), ("no", "No")], required=False)

    def matches(self, entry: PodEntry) -> bool:
        """Return whether the pod passes this validated form's search, kind and readiness filters."""
        pod, owner, chosen = entry.pod, entry.owner, self.cleaned_data
        words = [pod.name, pod.ref.owner.id, pod.node, *([owner.name, owner.project_name] if owner else [])]
        return (
            any(chosen["q"].casefold() in word.casefold() for word in words)
            and chosen["kind"] in ("", pod.ref.owner.kind)
            and chosen["ready"] in ("", "yes" if pod.serving else "no")
        )


def pods_page(request: HttpRequest) -> HttpResponse:
    """Render the pods that the user may see and the filters match, or the runtime's outage."""
    if (scope := _scope(request)).is_empty:
        raise PermissionDenied
    form = PodFilterForm(request.GET)
    context = {**admin.site.each_context(request), "title": "Pods", "form": form}
    try:
        context["entries"] = (
            list(filter(form.matches, read_pods(scope, helpers=True))) if form.is_valid() else []
        )
    except RuntimeUnavailable as outage:
        context["outage"] = outage.message
    return render(request, "console/pods.html", context)


def _scope(request: HttpRequest) -> Scope:
    """Return whose pods the visitor may see. Staff see all if they may read the first kind of workload."""
    opts = next(iter(kinds.registry.values())).rows.model._meta
    permissions = (f"{opts.app_label}.{verb}_{opts.model_name}" for verb in ("view", "change"))
    return scope_of(request, MinRole.PROJECT_MEMBER, *permissions)


def _is_visible(request: HttpRequest) -> bool:
    return not _scope(request).is_empty


sidebar.pages.append(
    sidebar.SidebarPage("Pods", "deployed_code", ("Workloads", 90), "admin:pods", pods_page, _is_visible)
)
