from typing import Any

from django.conf import settings
from django.http import HttpResponseBase
from django.utils import timezone
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from billing import caps, documents, lifecycle, months, reports, serializers
from billing.models import Credit, Invoice, Price, Usage
from kimo.core.api.views import StateMachineViewSet, route, verb
from projects.auth import HasKey, IsStaff, NoProjectKeys
from projects.serializers import ReasonInput, RequiredReasonInput
from projects.views import ResourceViewSet, ScopedViewSet


class BillingViewSet(ScopedViewSet):
    """These resources belong to a whole organization, so a key for one project cannot use them."""

    permission_classes: Any = [NoProjectKeys]


class UsageSums(ScopedViewSet):
    queryset = Usage.objects.all()
    serializer_class = serializers.UsageSerializer

    @extend_schema(parameters=[serializers.UsageQuery])
    def list(self, request: Request) -> Response:
        """Sum usage by the groups in `group_by`. That of a void invoice counts only with `invoice`."""
        query = self.parse_query(serializers.UsageQuery)
        if "project" in query:
            scope = self.scope.in_organization(self.get_organization(query).pk)
            query["project"] = scope.get_project(query["project"])
        is_bounded = query.keys() & {"to", "subject", "invoice"}
        start = query.pop("from", None if is_bounded else months.start_of(timezone.now()))
        by, end = query.pop("group_by"), query.pop("to", None)
        rows = self.get_queryset().filter(**query)
        hidden_ids = self.scope.find_hidden_ids() if "subject" in (*by, *query) else set()
        if query.get("subject") in hidden_ids:
            rows = rows.filter(subject="")
        sums = reports.sum_usage(
            rows if "invoice" in query else reports.without_void(rows), by, start, end, hidden_ids
        )
        return Response({"results": self.get_serializer(sums, many=True).data, "next": None})


class Balance(BillingViewSet):
    @extend_schema(parameters=[serializers.BalanceQuery], responses=serializers.BalanceSerializer)
    def retrieve(self, request: Request) -> Response:
        """Return this month's spend, the spend cap, and the credit that is left."""
        query = self.parse_query(serializers.BalanceQuery)
        organization, project = self.get_organization(query), None
        if "project" in query:
            project = self.scope.in_organization(organization.pk).get_project(query["project"], own=True)
        balance = {
            "organization": organization.pk,
            "project": project.pk if project else None,
            "currency": settings.CURRENCY,
            "spend": caps.get_spend((project or organization).pk),
            "spend_cap": (project or organization).spend_cap,
            "credits": reports.get_credit_balance(organization.pk),
        }
        return Response(serializers.BalanceSerializer(balance).data)


class Invoices(ResourceViewSet, BillingViewSet, StateMachineViewSet):
    """There is one invoice a month. It collects usage as a draft, and never changes once finalized."""

    queryset = Invoice.objects.select_related("organization", "credit_note").prefetch_related("lines")
    serializer_class = serializers.InvoiceSerializer
    list_query = serializers.InvoiceQuery

    @verb(ReasonInput, permission_classes=[IsStaff])
    def finalize(self, request: Request, id: str) -> Response:
        """Finalize a draft now. A new draft covers the rest of the month."""
        return self.run_action(lifecycle.finalize_invoice, ReasonInput)

    @verb(ReasonInput, permission_classes=[IsStaff])
    def pay(self, request: Request, id: str) -> Response:
        """Record that the invoice has been paid. Give any payment reference as the `reason`."""
        return self.run_action(lifecycle.pay_invoice, ReasonInput)

    @verb(RequiredReasonInput, permission_classes=[IsStaff])
    def void(self, request: Request, id: str) -> Response:
        """Cancel a finalized invoice. Its usage is not charged again, and its credit is refunded."""
        return self.run_action(lifecycle.void_invoice, RequiredReasonInput)

    @verb(RequiredReasonInput, permission_classes=[IsStaff])
    def write_off(self, request: Request, id: str) -> Response:
        """Give up on a past-due invoice. A credit note records its total, the reason and who did it."""
        return self.run_action(lifecycle.write_off_invoice, RequiredReasonInput)

    @route("/html", response={(200, "text/html"): OpenApiTypes.STR})
    def html(self, request: Request, id: str) -> HttpResponseBase:
        """Return the invoice as a self-contained HTML page."""
        return documents.render_html(self.get_object())

    @route("/pdf", response={(200, "application/pdf"): OpenApiTypes.BINARY})
    def pdf(self, request: Request, id: str) -> HttpResponseBase:
        """Download the invoice as a PDF."""
        return documents.render_pdf(self.get_object())

    @route("/csv", response={(200, "text/csv"): OpenApiTypes.STR})
    def csv(self, request: Request, id: str) -> HttpResponseBase:
        """Download the usage rows behind the invoice's lines, as CSV."""
        return documents.stream_usage_csv(self.get_object(), self.scope.find_hidden_ids())


class Credits(ResourceViewSet, BillingViewSet):
    """Credits form a ledger. An invoice draws on the balance when it is finalized."""

    queryset = Credit.objects.all()
    serializer_class = serializers.CreditSerializer
    list_query = serializers.OrganizationQuery

    def get_permissions(self) -> list[HasKey]:
        return [IsStaff() if self.action == "create" else NoProjectKeys()]

    @extend_schema(request=serializers.CreditInput)
    def create(self, request: Request) -> Response:
        body = self.parse_body(serializers.CreditInput)
        organization_id, actor = self.get_organization(body).pk, self.scope.actor
        entry = lifecycle.grant_credit(organization_id, body["amount"], reason=body["reason"], actor=actor)
        return self.respond(entry, 201)


class Prices(ResourceViewSet):
    """A price is the same for every organization, and applies until its meter's next price starts."""

    queryset = Price.objects.all()
    serializer_class = serializers.PriceSerializer
    list_query = serializers.PriceQuery

    def get_permissions(self) -> list[HasKey]:
        return [IsStaff() if self.action in ("create", "destroy") else HasKey()]

    def get_queryset(self) -> Any:
        return Price.objects.all()

    @extend_schema(request=serializers.PriceInput)
    def create(self, request: Request) -> Response:
        price = lifecycle.set_price(**self.parse_body(serializers.PriceInput), actor=self.scope.actor)
        return self.respond(price, 201)

    def destroy(self, request: Request, id: str) -> Response:
        """Withdraw a price that has not started."""
        lifecycle.withdraw_price(price := self.get_object())
        return self.respond(price)
