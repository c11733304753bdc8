"""Errors in chall-manager's form, {"code", "message", "details"}. The plugin crashes on any other form."""

from django.http import JsonResponse

from kimo.core.errors import InvalidTransition, KimoError

GRPC_CODES = {400: 3, 401: 16, 402: 8, 403: 7, 404: 5, 405: 12, 409: 6, 429: 8, 500: 13, 503: 14, 504: 4}
UNKNOWN, FAILED_PRECONDITION = 2, 9
# CTFd inserts a message as HTML, and a pod may have written part of it.
REPLACE_ANGLE_BRACKETS = str.maketrans(
    "<>", "\N{MATHEMATICAL LEFT ANGLE BRACKET}\N{MATHEMATICAL RIGHT ANGLE BRACKET}"
)


class AlreadyExists(KimoError):
    """A duplicate. The plugin recognises a duplicate instance by the words "already exist" in the message."""

    status = 409


class PluginInternalError(KimoError):
    status = 500


class StillStarting(KimoError):
    status = 504


def render_error(error: KimoError) -> JsonResponse:
    """Return the error as the plugin expects it, with a gRPC code and a message that is safe as HTML."""
    status, code = error.status, GRPC_CODES.get(error.status, UNKNOWN)
    if status == InvalidTransition.status and not isinstance(error, AlreadyExists):
        status, code = 400, FAILED_PRECONDITION  # The plugin takes every 409 for a duplicate.
    body = {"code": code, "message": error.message.translate(REPLACE_ANGLE_BRACKETS), "details": []}
    # The JSON is indented, because the plugin reads a list line by line whatever its status. It would take
    # a one-line error to mean that a team has no instances, and so has spent none of its quota ("mana").
    return JsonResponse(body, status=status, headers=error.headers, json_dumps_params={"indent": 1})
