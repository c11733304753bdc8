"""Every failure leaves as {"code", "message", "details"}: the plugin crashes on anything else."""

from django.http import JsonResponse

from kimo.core.errors import InvalidTransition, KimoError

GRPC_CODES = {400: 3, 401: 16, 402: 8, 403: 7, 404: 5, 405: 12, 409: 6, 429: 8, 500: 13, 503: 14, 504: 4}
UNKNOWN, FAILED_PRECONDITION = 2, 9
# CTFd inserts a message as HTML, and a pod may have written part of it.
NO_TAGS = str.maketrans("<>", "\N{MATHEMATICAL LEFT ANGLE BRACKET}\N{MATHEMATICAL RIGHT ANGLE BRACKET}")


class AlreadyExists(KimoError):
    """For a player, the plugin knows it by the words "already exist"."""

    status = 409


class Internal(KimoError):
    status = 500


class StillStarting(KimoError):
    status = 504


def error_response(error: KimoError) -> JsonResponse:
    status, code = error.status, GRPC_CODES.get(error.status, UNKNOWN)
    if status == InvalidTransition.status and not isinstance(error, AlreadyExists):
        status, code = 400, FAILED_PRECONDITION  # The plugin takes every 409 for a duplicate.
    body = {"code": code, "message": error.message.translate(NO_TAGS), "details": []}
    # The plugin reads a list line by line, whatever its status. It would take an error on one line for a
    # team that has no instances, and so has spent no mana.
    return JsonResponse(body, status=status, headers=error.headers, json_dumps_params={"indent": 1})
