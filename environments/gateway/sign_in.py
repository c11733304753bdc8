"""The page to which the gateway sends a browser that must sign in to a private workload."""

from string import punctuation
from typing import Any
from urllib.parse import quote

from django.http import Http404, HttpResponse
from django.shortcuts import redirect

from environments.gateway import targets
from environments.gateway.origins import parse_label
from environments.gateway.request import HOST
from environments.workloads import addresses, kinds, logins


def enter(request: Any) -> HttpResponse:
    """Redirect the user through a login link to `?path` at `?host`. Raises Http404 without access."""
    host, path = request.GET.get("host", ""), quote(request.GET.get("path", "/"), safe=punctuation)
    label = parse_label(host.encode()) if HOST.fullmatch(host.encode()) else None
    target = targets.load([label]).get(label) if label else None
    if not (target and target.routing.has_logins and path.startswith("/")):
        raise Http404
    scope = logins.scope_for_entry(request.user, target.id, request.session.session_key)
    if not scope.covers(target.organization, target.project, target.people):
        raise Http404
    workload = kinds.registry[target.kind].rows.get(pk=target.row_id)
    return redirect(logins.issue(workload, scope, addresses.url(host.partition(".")[0].lower()), path).url)
