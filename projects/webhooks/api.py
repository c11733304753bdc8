from typing import Any

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework.mixins import RetrieveModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from kimo.core.api.fields import Filters
from kimo.core.api.pagination import NewestFirstPagination
from kimo.core.api.views import StateMachineViewSet, route, verb
from projects.auth import NoProjectKeys, ProjectKeysOnlyRead
from projects.views import ResourceViewSet, ScopedViewSet
from projects.webhooks import lifecycle, serializers
from projects.webhooks.models import Delivery, Event, Webhook

DELIVERIES = Delivery.objects.select_related("event").prefetch_related("attempts")


class EventPagination(NewestFirstPagination):
    ordering = "-sequence"


class Events(ResourceViewSet):
    """An event records a change, and is kept for 30 days. The body of a webhook request is an event."""

    queryset = Event.objects.all()
    serializer_class = serializers.EventSerializer
    list_query = serializers.EventQuery
    permission_classes = [ProjectKeysOnlyRead]
    pagination_class = EventPagination

    @verb(serializers.ReplayInput, serializers.ReplaySerializer)
    def replay(self, request: Request, id: str) -> Response:
        """Send the event again, with the same `webhook-id`. A pending delivery of it is tried now instead."""
        event, webhook = self.get_object(), None
        if webhook_id := self.parse_body(serializers.ReplayInput).get("webhook"):
            webhook = get_object_or_404(Webhook, pk=webhook_id, organization=event.organization_id)
        event.new_deliveries = lifecycle.replay_event(event, webhook, actor=self.scope.actor)
        return Response(serializers.ReplaySerializer(event).data)


class Webhooks(ResourceViewSet, StateMachineViewSet):
    """A webhook is an endpoint that receives the organization's events, signed as Standard Webhooks."""

    queryset = Webhook.objects.select_related("user")
    serializer_class = serializers.WebhookSerializer
    list_query = serializers.WebhookQuery
    hides_deleted = True
    permission_classes = [NoProjectKeys]

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        if self.action in ("create", "rotate"):
            self.wait_s = 0  # A response that is read again after waiting would lack the secret.

    def get_filters(self, shape: type[Filters]) -> dict[str, Any]:
        return self._load_project(self.parse_query(shape), self.key.organization_id)

    @extend_schema(request=serializers.WebhookInput, responses={201: serializers.WebhookSecretSerializer})
    def create(self, request: Request) -> Response:
        body = self._load_project(self.parse_body(serializers.WebhookInput), self.key.organization_id)
        webhook, secret = lifecycle.create_webhook(self.key.organization, actor=self.scope.actor, **body)
        return self._respond_with_secret(webhook, secret, 201)

    @extend_schema(request=serializers.WebhookUpdate)
    def partial_update(self, request: Request, id: str) -> Response:
        webhook = self.get_object()
        body = self._load_project(
            self.parse_body(serializers.WebhookUpdate, partial=True), webhook.organization_id
        )
        lifecycle.update_webhook(webhook, actor=self.scope.actor, **body)
        return self.respond(webhook)

    def destroy(self, request: Request, id: str) -> Response:
        """Delete the webhook. Its pending deliveries fail."""
        return self.run_action(lifecycle.delete_webhook)

    @verb()
    def enable(self, request: Request, id: str) -> Response:
        """Resume sending events to the webhook. `:replay` sends those that it has missed."""
        return self.run_action(lifecycle.enable_webhook)

    @verb()
    def disable(self, request: Request, id: str) -> Response:
        """Stop sending events to the webhook. Its pending deliveries fail."""
        return self.run_action(lifecycle.disable_webhook)

    @verb(serializers.RotateInput, serializers.WebhookSecretSerializer)
    def rotate(self, request: Request, id: str) -> Response:
        """Replace the webhook's secret, and return the new one."""
        webhook = self.get_object()
        secret = lifecycle.rotate_secret(webhook, **self.parse_body(serializers.RotateInput))
        return self._respond_with_secret(webhook, secret, 200)

    @verb(response=serializers.DeliverySerializer)
    def ping(self, request: Request, id: str) -> Response:
        """Send the webhook a `webhook.ping` event, with no retries, and return the delivery."""
        webhook = self.get_object()
        self.parse_body()  # This rejects a body that has fields.
        delivery = lifecycle.ping_webhook(webhook, actor=self.scope.actor)
        return Response(serializers.DeliverySerializer(delivery).data)

    @verb(serializers.ReplayMissedInput, serializers.ReplayedSerializer)
    def replay(self, request: Request, id: str) -> Response:
        """Send the subscribed events that the webhook has missed, up to 1,000 per call."""
        webhook, since = self.get_object(), self.parse_body(serializers.ReplayMissedInput).get("since")
        replayed = lifecycle.replay_missed(webhook, since, actor=self.scope.actor)
        return Response({"replayed": replayed, "more": lifecycle.find_missed(webhook, since).exists()})

    @route("/deliveries", response=serializers.DeliverySerializer(many=True), query=serializers.DeliveryQuery)
    def deliveries(self, request: Request, id: str) -> Response:
        """List the webhook's deliveries, each with its attempts."""
        rows = DELIVERIES.filter(webhook=self.get_object(), **self.parse_query(serializers.DeliveryQuery))
        rows = self.scope.restrict(rows, Deliveries.organization_column)
        return self.respond_with_page(rows, serializers.DeliverySerializer)

    def reload_serializer(self, subject: str) -> Any:
        """Return a fresh serializer of the object that `?wait` waits for: after a ping, the delivery."""
        if self.action == "ping":
            return serializers.DeliverySerializer(DELIVERIES.get(pk=subject))
        return super().reload_serializer(subject)

    def _load_project(self, fields: dict[str, Any], organization_id: str) -> dict[str, Any]:
        """Replace any `project` name or id in `fields` with that organization's Project, and return them."""
        if fields.get("project"):
            scope = self.scope.in_organization(organization_id)
            fields["project"] = scope.get_project(fields["project"], own=True)
        return fields

    def _respond_with_secret(self, webhook: Any, secret: str, status: int) -> Response:
        webhook.secret = secret
        return Response(serializers.WebhookSecretSerializer(webhook).data, status=status)


class Deliveries(RetrieveModelMixin, ScopedViewSet, StateMachineViewSet):
    """A delivery is one event on its way to one webhook."""

    queryset = DELIVERIES
    serializer_class = serializers.DeliverySerializer
    permission_classes = [NoProjectKeys]
    organization_column = "webhook__organization"
