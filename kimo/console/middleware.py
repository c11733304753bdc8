from django.http import HttpRequest, HttpResponse, QueryDict
from django.utils.deprecation import MiddlewareMixin

from kimo.core.api.errors import error_response
from kimo.core.db.connections import DATABASE_ERRORS
from kimo.core.errors import DatabaseUnavailable, Invalid


def names_and_values(query: QueryDict) -> list[str]:
    """Return every name and every value in a query string or a form."""
    return [text for name, values in query.lists() for text in (name, *values)]


class ConsoleErrorMiddleware(MiddlewareMixin):
    """Answers 400 to a NUL in the URL and 503 to a database outage, where the console would answer 500."""

    def process_request(self, request: HttpRequest) -> HttpResponse | None:
        if any("\0" in text for text in (request.path, *names_and_values(request.GET))):
            return error_response(Invalid("Text cannot hold a NUL character."))
        return None

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        return error_response(DatabaseUnavailable()) if isinstance(exception, DATABASE_ERRORS) else None
