from django import forms
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from environments.runtime.workloads import RuntimeUnavailable
from environments.workloads.pod_list import Entry, read_pods
from kimo.console.forms import Choice, Text
from kimo.console.permissions import Who, scope_of

KINDS = ("environment", "instance", "session", "template")


class Choices(forms.Form):
    q = Text(label="Search", required=False)
    kind = Choice(choices=[("", "All"), *((kind, kind.capitalize()) for kind in KINDS)], required=False)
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
    scope = scope_of(request, Who.MEMBER, "workspaces.view_environment", "workspaces.change_environment")
    if scope.is_empty:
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
