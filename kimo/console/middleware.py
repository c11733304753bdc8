from django.http import HttpRequest, HttpResponse, QueryDict
from django.utils.deprecation import MiddlewareMixin

from kimo.core.api.errors import error_response
from kimo.core.db.connections import DATABASE_ERRORS
from kimo.core.errors import DatabaseUnavailable, Invalid


def texts_of(query: QueryDict) -> list[str]:
    return [text for name, values in query.lists() for text in (name, *values)]


class ClearRefusals(MiddlewareMixin):
    """For the console's pages, which would answer 500 in these two cases."""

    def process_request(self, request: HttpRequest) -> HttpResponse | None:
        if any("\0" in text for text in (request.path, *texts_of(request.GET))):
            return error_response(Invalid("Text cannot hold a NUL character."))
        return None

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        return error_response(DatabaseUnavailable()) if isinstance(exception, DATABASE_ERRORS) else None
