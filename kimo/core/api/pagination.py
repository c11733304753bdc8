from typing import Any

from django.core.exceptions import ValidationError
from rest_framework import exceptions, pagination
from rest_framework.request import Request
from rest_framework.response import Response

from kimo.core.errors import Invalid


class NewestFirstPagination(pagination.CursorPagination):
    ordering: Any = ("-created_at", "-id")
    page_size = 50
    page_size_query_param = "limit"
    max_page_size = 1000

    def get_page_size(self, request: Request) -> int | None:
        """Return `?limit`, capped at the maximum. Raises Invalid unless it is a positive whole number."""
        limit = request.query_params.get("limit", str(self.page_size)).strip()
        if not (limit.isdecimal() and len(limit) < 10 and int(limit) > 0):
            raise Invalid.field("limit", f"Must be a whole number from 1 to {self.max_page_size}.")
        return min(int(limit), self.max_page_size)

    def paginate_queryset(self, queryset: Any, request: Request, view: Any = None) -> Any:
        try:
            return super().paginate_queryset(queryset, request, view)
        except (exceptions.NotFound, ValidationError, ValueError):
            raise Invalid.field("cursor", "Use the `next` address of the page before, unchanged.") from None

    def get_paginated_response(self, data: Any) -> Response:
        return Response({"results": data, "next": self.get_next_link()})

    def get_paginated_response_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
        return {
            "type": "object",
            "required": ["results", "next"],
            "properties": {"results": schema, "next": {"type": "string", "format": "uri", "nullable": True}},
        }


class OldestFirstPagination(NewestFirstPagination):
    ordering = "id"
    page_size = 500
