from dataclasses import replace
from typing import Any

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.decorators import action
from rest_framework.mixins import ListModelMixin, RetrieveModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from kimo.core.api.pagination import NewestFirst
from kimo.core.api.views import StateMachineViewSet, verb
from projects.auth import NoProjectKeys, ProjectKeysOnlyRead
from projects.views import ScopedViewSet
from projects.webhooks import lifecycle, serializers
from projects.webhooks.models import Delivery, Event, Webhook
from projects.webhooks.serializers import EventSerializer

DELIVERIES = Delivery.objects.select_related("event").prefetch_related("attempts")


class BySequence(NewestFirst):
    ordering = "-sequence"


@extend_schema_view(list=extend_schema(parameters=[serializers.EventQuery]))
class Events(ListModelMixin, RetrieveModelMixin, ScopedViewSet):
    """Every change of the last 30 days. A webhook's body is one of these."""

    queryset = Event.objects.all()
    serializer_class = EventSerializer
    permission_classes = [ProjectKeysOnlyRead]
    pagination_class = BySequence

    def filter_queryset(self, queryset: Any) -> Any:
        query = self.query(serializers.EventQuery) if self.action == "list" else {}
        if "project" in query:
            query["project"] = self.scope.project(query["project"])
        if "type" in query:
            query["type__regex"] = "^" + query.pop("type").replace(".", r"\.").replace("*", ".*") + "$"
        return queryset.filter(**query)

    @verb(serializers.ReplayInput, serializers.ReplaySerializer)
    def replay(self, request: Request, id: str) -> Response:
        """Send it again, as a new delivery with the same `webhook-id`."""
        event, webhook = self.get_object(), None
        if wanted := self.body(serializers.ReplayInput).get("webhook"):
            webhook = get_object_or_404(Webhook, pk=wanted, organization=event.organization_id)
        event.new_deliveries = lifecycle.replay(event, webhook, actor=self.scope.actor)
        return Response(serializers.ReplaySerializer(event).data)


@extend_schema_view(list=extend_schema(parameters=[serializers.WebhookQuery]))
class Webhooks(ListModelMixin, RetrieveModelMixin, ScopedViewSet, StateMachineViewSet):
    """Endpoints that are sent the organization's events, signed as Standard Webhooks."""

    queryset = Webhook.objects.all()
    serializer_class = serializers.WebhookSerializer
    permission_classes = [NoProjectKeys]

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        if self.action in ("create", "rotate"):
            self.wait_s = 0  # A second look would not show the secret.

    def filter_queryset(self, queryset: Any) -> Any:
        if self.action != "list":
            return queryset
        query = self._with_project(self.query(serializers.WebhookQuery), self.key.organization_id)
        if "enabled" in query:
            query["state"] = Webhook.State.ENABLED if query.pop("enabled") else Webhook.State.DISABLED
        return (queryset if "state" in query else queryset.exclude(state=Webhook.State.DELETED)).filter(
            **query
        )

    @extend_schema(request=serializers.WebhookInput, responses={201: serializers.WebhookSecretSerializer})
    def create(self, request: Request) -> Response:
        body = self._with_project(self.body(serializers.WebhookInput), self.key.organization_id)
        return self._with_secret(
            *lifecycle.create(self.key.organization, actor=self.scope.actor, **body), 201
        )

    @extend_schema(request=serializers.WebhookUpdate)
    def partial_update(self, request: Request, id: str) -> Response:
        webhook = self.get_object()
        body = self._with_project(self.body(serializers.WebhookUpdate, partial=True), webhook.organization_id)
        lifecycle.update(webhook, actor=self.scope.actor, **body)
        return self.answer(webhook)

    def destroy(self, request: Request, id: str) -> Response:
        """What is waiting to be sent to it fails."""
        return self.act(lifecycle.delete)

    @verb()
    def enable(self, request: Request, id: str) -> Response:
        """Send to it again. `:replay` sends what it has missed."""
        return self.act(lifecycle.enable)

    @verb()
    def disable(self, request: Request, id: str) -> Response:
        """Send nothing to it. What is waiting fails."""
        return self.act(lifecycle.disable)

    @verb(serializers.RotateInput, serializers.WebhookSecretSerializer)
    def rotate(self, request: Request, id: str) -> Response:
        """Make a new secret."""
        webhook = self.get_object()
        return self._with_secret(
            webhook, lifecycle.rotate(webhook, **self.body(serializers.RotateInput)), 200
        )

    @verb(answer=serializers.DeliverySerializer)
    def ping(self, request: Request, id: str) -> Response:
        """Send it a `webhook.ping`, once. Answers with the delivery."""
        webhook = self.get_object()
        self.body()
        return Response(serializers.DeliverySerializer(lifecycle.ping(webhook, actor=self.scope.actor)).data)

    @verb(serializers.ReplayMissedInput, serializers.ReplayedSerializer)
    def replay(self, request: Request, id: str) -> Response:
        """Send it the events since a time that it wants and has not had, 1,000 at a call."""
        webhook, since = self.get_object(), self.body(serializers.ReplayMissedInput)["since"]
        replayed, more = lifecycle.replay_missed(webhook, since, actor=self.scope.actor)
        return Response({"replayed": replayed, "more": more})

    @extend_schema(
        parameters=[serializers.DeliveryQuery], responses=serializers.DeliverySerializer(many=True)
    )
    @action(["get"], detail=True, url_path="/deliveries")
    def deliveries(self, request: Request, id: str) -> Response:
        """Each with its attempts."""
        rows = DELIVERIES.filter(webhook=self.get_object(), **self.query(serializers.DeliveryQuery))
        page = self.paginate_queryset(rows)
        return self.get_paginated_response(serializers.DeliverySerializer(page, many=True).data)

    def read_again(self, subject: str) -> Any:
        if self.action == "ping":
            return serializers.DeliverySerializer(DELIVERIES.get(pk=subject))
        return super().read_again(subject)

    def _with_project(self, fields: dict[str, Any], organization_id: str) -> dict[str, Any]:
        if fields.get("project"):
            owner = replace(self.scope, organization_id=organization_id)
            fields["project"] = owner.project(fields["project"], own=True)
        return fields

    def _with_secret(self, webhook: Any, secret: str, status: int) -> Response:
        webhook.secret = secret
        return Response(serializers.WebhookSecretSerializer(webhook).data, status=status)


class Deliveries(RetrieveModelMixin, ScopedViewSet, StateMachineViewSet):
    """One event on its way to one webhook."""

    queryset = DELIVERIES
    serializer_class = serializers.DeliverySerializer
    permission_classes = [NoProjectKeys]
    organization_column = "webhook__organization"
    project_column = None
