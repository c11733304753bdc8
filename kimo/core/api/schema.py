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

DECIMAL_PATTERN = r"^-?[0-9]+(\.[0-9]+)?$"
# The actions whose response is not the object, and which therefore take no `?wait`.
NEVER_WAIT = re.compile(
    r"list.*|trace|logs|login|ensure|failure|deliveries|findings|sbom|html|pdf|csv|std(out|err)|put_stdin|.*(file|terminal).*"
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
    """Describes money with no limit on decimal places, since nothing is rounded before the invoice."""

    target_class = MoneyField
    match_subclasses = True

    def map_serializer_field(self, auto_schema: Any, direction: Any) -> dict[str, Any]:
        text = {"type": "string", "format": "decimal", "pattern": DECIMAL_PATTERN, "example": "12.50"}
        return text if direction == "response" else {"oneOf": [text, {"type": "number"}]}


class AutoSchema(openapi.AutoSchema):
    def get_override_parameters(self) -> list[Any]:
        """Return the parameters that the conventions add: a list's filters, `?wait` and Idempotency-Key."""
        parameters: list[Any] = []
        action = getattr(self.view, "action", "")
        if action == "list" and (query := getattr(self.view, "list_query", None)):
            parameters.append(query)
        if hasattr(self.view, "trace") and not NEVER_WAIT.fullmatch(action):
            parameters.append(WaitQuery)
        if self.method == "POST":
            description = "A repeat within 24 hours returns the first result."
            parameters.append(OpenApiParameter(idempotency.HEADER, str, "header", description=description))
        return parameters

    def get_operation_id(self) -> str:
        """Return `basename_action`, with `_by_get` added for the GET form of a repeatable action."""
        action = getattr(self.view, "action", None)
        name = f"{getattr(self.view, 'basename', '')}_{action}"
        is_second_method = self.method == "GET" and action in getattr(self.view, "repeatable", ())
        return f"{name}_by_get" if is_second_method else name

    def resolve_serializer(self, serializer: Any, direction: Any, bypass_extensions: bool = False) -> Any:
        """Return the serializer's component. That of an Input says that it allows no other properties."""
        component = super().resolve_serializer(serializer, direction, bypass_extensions)
        if component.schema and isinstance(component.object, Input):
            component.schema["additionalProperties"] = False
        return component

    def get_operation(self, *args: Any, **kwargs: Any) -> Any:
        """Return the operation with the error as its default response. A DELETE returns the object."""
        if operation := super().get_operation(*args, **kwargs):
            if "204" in operation["responses"]:
                content = self._json_content(self.get_response_serializers())
                operation["responses"] = {"200": {"content": content, "description": ""}}
            operation["responses"]["default"] = {"description": "", "content": self._json_content(Error())}
        return operation

    def _json_content(self, serializer: Any) -> dict[str, Any]:
        return {"application/json": {"schema": self.resolve_serializer(serializer, "response").ref}}


def drop_optional_slash(endpoints: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Strip the optional final slash from each endpoint's path. This is a preprocessing hook."""
    return [(path.rstrip("/"), *rest) for path, *rest in endpoints]


class CachedSchemaGenerator(SchemaGenerator):
    """Generates the OpenAPI document once for each process, since that is slow and anyone may ask."""

    def get_schema(self, request: Any = None, public: bool = False) -> Any:
        return _document()


@cache
def _document() -> Any:
    return SchemaGenerator().get_schema(public=True)
