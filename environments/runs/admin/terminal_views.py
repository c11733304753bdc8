"""The routes that the console's terminal calls. They do for a login what the API's do for a key."""

import json
from typing import Any

from django.http import HttpRequest, HttpResponseBase, HttpResponseNotAllowed, JsonResponse

from environments.runs import terminals
from environments.runs.api import terminals as api
from environments.runs.api.serializers import OutputQuery
from environments.runs.models import ExecTarget
from kimo.console import streams
from kimo.console.scopes import get_user_scope
from kimo.core import crypto


def list_or_open(admin: Any, request: HttpRequest, target: ExecTarget) -> HttpResponseBase:
    """List the workload's terminals without waking it, or for a POST, open a new one."""
    if request.method != "POST":
        return api.respond_with_list(target) if target.is_up else JsonResponse({"results": []})
    body = streams.parse(api.TerminalInput, request.POST)
    admin.prepare_for_exec(target, get_user_scope(request).actor)
    return api.respond_with_new(target, body, _idempotency_key(request))


def use(admin: Any, request: HttpRequest, target: ExecTarget, terminal: str) -> HttpResponseBase:
    """Stream a terminal's output, kill it, or for a POST, type into it or resize it."""
    if request.method == "GET":
        return api.respond_with_output(target, terminal, streams.parse(OutputQuery, request.GET))
    if request.method == "DELETE":
        return api.call_guest(target, lambda guest: terminals.kill(guest, terminal))
    if request.method != "POST":
        return HttpResponseNotAllowed(["GET", "POST", "DELETE"])
    if "cols" in request.POST:
        size = streams.parse(api.SizeInput, request.POST)
        return api.call_guest(target, lambda guest: guest.resize(terminal, (size["cols"], size["rows"])))
    keys, idempotency_key = streams.parse(api.KeysInput, request.POST)["data"], _idempotency_key(request)
    return api.call_guest(target, lambda guest: guest.write(terminal, keys, idempotency_key))


def _idempotency_key(request: HttpRequest) -> str:
    """Return what lets the guest recognize a request that the browser sends again, or "" with no token."""
    token = request.POST.get("submission")
    return crypto.digest(json.dumps([request.session.session_key, request.path, token])) if token else ""
