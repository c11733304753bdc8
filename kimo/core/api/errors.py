"""Turns every API failure into a response of the form {"error": {"code", "message", "fields"?}}."""

from collections.abc import Iterator
from typing import Any

from django.core.exceptions import SuspiciousOperation
from django.http import Http404, HttpRequest, JsonResponse
from django.views.decorators.csrf import csrf_exempt
from rest_framework import exceptions
from rest_framework.settings import api_settings

from kimo.core import errors
from kimo.core.db.connections import DATABASE_ERRORS

BY_STATUS: dict[int, type[errors.KimoError]] = {
    error_class.status: error_class
    for error_class in (errors.Unauthenticated, errors.Forbidden, errors.NotFound, errors.MethodNotAllowed)
}


def error_response(error: errors.KimoError) -> JsonResponse:
    """Return the error as JSON."""
    return _mark_for_retry(JsonResponse(error.body, status=error.status, headers=error.headers), error)


def _mark_for_retry(response: JsonResponse, error: errors.KimoError) -> JsonResponse:
    """Return the response, marked so that the middleware repeats the request if the error is TryAgainSoon."""
    if isinstance(error, errors.TryAgainSoon):
        response.retry_subject = error.subject  # type: ignore[attr-defined]
    return response


def handle_exception(exception: Exception, context: dict[str, Any]) -> JsonResponse | None:
    """Render an exception for DRF in the view's error format, or return None if it is a bug in Kimo."""
    render = getattr(context.get("view"), "render_error", error_response)
    return _mark_for_retry(render(error), error) if (error := as_kimo_error(exception)) else None


def as_kimo_error(exception: Exception) -> errors.KimoError | None:
    """Return the KimoError that stands for the exception, or None if the exception is a bug in Kimo."""
    match exception:
        case errors.KimoError():
            return exception
        case exceptions.ValidationError():
            return to_invalid(exception.detail)
        case exceptions.NotAuthenticated():
            return errors.Unauthenticated("Send an API key: Authorization: Bearer <key>.")
        case exceptions.APIException():
            return BY_STATUS.get(exception.status_code, errors.Invalid)(str(exception.detail))
        case Http404():
            return errors.NotFound("There is no such object, or this key cannot see it.")
        case SuspiciousOperation():
            return errors.Invalid(str(exception))
    return errors.DatabaseUnavailable() if isinstance(exception, DATABASE_ERRORS) else None


def to_invalid(detail: Any) -> errors.Invalid:
    """Return an Invalid error that lists DRF's nested validation messages under dotted field names."""
    fields: dict[str, list[str]] = {}
    for path, message in _flatten(detail, ()):
        fields.setdefault(".".join(path) or "body", []).append(message)
    summary = " ".join(f"{name}: {messages[0]}" for name, messages in list(fields.items())[:5])
    return errors.Invalid(summary, fields)


def _flatten(detail: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each message in DRF's nested error detail, with the path of keys and indexes to its field."""
    if isinstance(detail, dict):
        for key, inner in detail.items():
            is_field = key != api_settings.NON_FIELD_ERRORS_KEY
            yield from _flatten(inner, (*path, str(key)) if is_field else path)
    elif isinstance(detail, list):
        for index, inner in enumerate(detail):
            yield from _flatten(inner, path if isinstance(inner, str) else (*path, str(index)))
    else:
        yield path, str(detail)


@csrf_exempt
def no_such_route(request: HttpRequest) -> JsonResponse:
    return error_response(errors.NotFound("There is no such route. They are listed at /api/v1/docs."))
