"""Adds the conventions to each operation of the OpenAPI document."""

import re
from functools import cache
from typing import Any

from drf_spectacular import openapi
from drf_spectacular.extensions import OpenApiSerializerFieldExtension
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.utils import OpenApiParameter
from rest_framework import serializers

from kimo.core.api import idempotency
from kimo.core.api.fields import Input, MoneyField
from kimo.core.api.waiting import WaitQuery

NEVER_WAIT = re.compile(
    r"list.*|trace|logs|login|ensure|failure|deliveries|findings|sbom|html|pdf|csv|std(out|err)|.*(file|terminal).*"
)


class ErrorDetail(serializers.Serializer):
    def get_fields(self) -> dict[str, serializers.Field]:
        messages = serializers.ListField(child=serializers.CharField())
        return {
            "code": serializers.CharField(),
            "message": serializers.CharField(),
            "fields": serializers.DictField(child=messages, required=False),
        }


class Error(serializers.Serializer):
    error = ErrorDetail()


class MoneySchema(OpenApiSerializerFieldExtension):
    """An answer can have more places than a request may give, since nothing is rounded before the invoice."""

    target_class = MoneyField
    match_subclasses = True

    def map_serializer_field(self, auto_schema: Any, direction: Any) -> dict[str, Any]:
        text = {
            "type": "string",
            "format": "decimal",
            "pattern": r"^-?[0-9]+(\.[0-9]+)?$",
            "example": "12.50",
        }
        return text if direction == "response" else {"oneOf": [text, {"type": "number"}]}


class AutoSchema(openapi.AutoSchema):
    def get_override_parameters(self) -> list[Any]:
        parameters: list[Any] = []
        if hasattr(self.view, "trace") and not NEVER_WAIT.fullmatch(getattr(self.view, "action", "")):
            parameters.append(WaitQuery)
        if self.method == "POST":
            description = "A repeat within 24 hours returns the first result."
            parameters.append(OpenApiParameter(idempotency.HEADER, str, "header", description=description))
        return parameters

    def get_operation_id(self) -> str:
        action = getattr(self.view, "action", None)
        name = f"{getattr(self.view, 'basename', '')}_{action}"
        is_second_method = self.method == "GET" and action in getattr(self.view, "repeatable", ())
        return f"{name}_by_get" if is_second_method else name

    def _map_basic_serializer(self, serializer: Any, direction: Any) -> Any:
        schema = super()._map_basic_serializer(serializer, direction)
        return schema | {"additionalProperties": False} if isinstance(serializer, Input) else schema

    def _get_response_bodies(self, direction: Any = "response") -> Any:
        bodies = super()._get_response_bodies(direction)
        if "204" in bodies:  # DELETE answers with the object.
            bodies = {"200": self._get_response_for_code(self.get_response_serializers(), "200")}
        error = self.resolve_serializer(Error(), "response").ref
        return {**bodies, "default": {"description": "", "content": {"application/json": {"schema": error}}}}


def drop_optional_slash(endpoints: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    return [(path.rstrip("/"), *rest) for path, *rest in endpoints]


class GeneratedOnce(SchemaGenerator):
    """Anyone may ask for the document, which is slow to make and the same for all."""

    def get_schema(self, request: Any = None, public: bool = False) -> Any:
        return _document()


@cache
def _document() -> Any:
    return SchemaGenerator().get_schema(public=True)
