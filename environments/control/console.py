from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from environments.control.overview import read_pods
from environments.runtime.workloads import RuntimeUnavailable


def pods_page(request: HttpRequest) -> HttpResponse:
    if not request.user.has_perm("workspaces.view_environment"):
        raise PermissionDenied
    context = {**admin.site.each_context(request), "title": "Pods"}
    try:
        context["entries"] = read_pods(helpers=True)
    except RuntimeUnavailable as outage:
        context["outage"] = outage.message
    return render(request, "console/pods.html", context)
