import time
from collections.abc import Callable
from typing import TypeVar

import msgspec
from django.conf import settings
from django.utils.crypto import constant_time_compare
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from environments.meter.wire import MeterReport, Receipt, ResourceReport
from environments.nodes import lifecycle
from environments.nodes.models import Node, find
from environments.workloads import resource_reports
from kimo.core.api.fields import ChoiceField, DurationField, Filters, Input
from kimo.core.api.views import StateMachineViewSet, ViewSet, verb
from kimo.core.errors import Invalid, Unauthenticated
from projects.auth import IsStaff
from projects.views import ResourceViewSet

Report = TypeVar("Report")


class NodeSerializer(serializers.ModelSerializer):
    class Meta:
        model = Node
        fields = (
            *("id", "name", "state", "reason", "problem", "cpu", "memory_mib"),
            *("meter_heard_at", "meter_is_silent", "meter_problem"),
            *("notice_until", "deadline", "created_at", "changed_at"),
        )


class NodeQuery(Filters):
    state = ChoiceField(Node.State.values)
    name = serializers.CharField()


class DrainInput(Input):
    deadline_s = DurationField(
        min_value=0, default=lifecycle.DEADLINE_S, help_text="Until all work on it ends."
    )
    notice_s = DurationField(
        min_value=0, default=lifecycle.NOTICE_S, help_text="Until preemptible sessions end."
    )


class NodeViewSet(ResourceViewSet, StateMachineViewSet):
    """The machines that pods run on, for staff. A node's name can stand in for its id."""

    queryset = Node.objects.all()
    serializer_class = NodeSerializer
    list_query = NodeQuery
    permission_classes = [IsStaff]

    def get_object(self) -> Node:
        return find(self.kwargs["id"]) or super().get_object()

    @verb()
    def cordon(self, request: Request, id: str) -> Response:
        """Keep new work off the node. What runs there goes on."""
        return self.run_action(lifecycle.cordon)

    @verb()
    def uncordon(self, request: Request, id: str) -> Response:
        """Let the node take work again, and cancel any drain."""
        return self.run_action(lifecycle.uncordon)

    @verb(DrainInput)
    def drain(self, request: Request, id: str) -> Response:
        """Move or end all work on the node, for maintenance."""
        return self.run_action(lifecycle.drain, DrainInput)

    @verb()
    def retire(self, request: Request, id: str) -> Response:
        """Stop using a node that is provisioning, unhealthy or in maintenance."""
        return self.run_action(lifecycle.retire)

    @verb()
    def readmit(self, request: Request, id: str) -> Response:
        """Use a retired node again. Its machine must still be in the cluster."""
        return self.run_action(lifecycle.readmit)


@extend_schema(exclude=True)
class Meters(ViewSet):
    """The routes for meters' reports. They take the meter token, and no API key."""

    authentication_classes = permission_classes = ()
    repeatable = ("report", "report_resources")

    def report(self, request: Request) -> Response:
        """Record which pods have run, for billing, and respond with a receipt."""
        return _accept_report(request, MeterReport, lifecycle.record_meter_report)

    def report_resources(self, request: Request) -> Response:
        """Record the CPU, memory and disk that a node's pods use, and respond with a receipt."""
        return _accept_report(request, ResourceReport, resource_reports.record_report)


def _accept_report(request: Request, report_type: type[Report], record: Callable[[Report], None]) -> Response:
    """Check the token, and pass the body to `record`. Responds with when it came and was answered."""
    received_at = time.time()
    authorization = request.headers.get("Authorization", "")
    tokens = (settings.METER_TOKEN, *settings.OLD_METER_TOKENS)
    if not any(constant_time_compare(authorization, f"Bearer {token}") for token in tokens):
        raise Unauthenticated("This takes a meter's token, which `kimo manage metertoken` prints.")
    try:
        report = msgspec.convert(request.data, report_type)
    except msgspec.ValidationError as error:
        raise Invalid(f"This is not a meter's report: {error}.") from None
    record(report)
    return Response(msgspec.to_builtins(Receipt(received_at, time.time())))
