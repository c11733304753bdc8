from typing import Any

from django.conf import settings
from django.http import HttpResponseBase
from django.utils import timezone
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.decorators import action
from rest_framework.mixins import ListModelMixin, RetrieveModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from billing import caps, credits, documents, lifecycle, months, prices, reports, serializers
from billing.models import Credit, Invoice, Price, Usage
from kimo.core.api.views import StateMachineViewSet, verb
from projects.auth import HasKey, IsStaff, NoProjectKeys
from projects.serializers import ReasonInput, RequiredReasonInput
from projects.views import ScopedViewSet


class BillingViewSet(ScopedViewSet):
    """For what belongs to a whole organization."""

    permission_classes: Any = [NoProjectKeys]
    project_column = None


class UsageSums(ScopedViewSet):
    queryset = Usage.objects.all()
    serializer_class = serializers.UsageSerializer

    @extend_schema(parameters=[serializers.UsageQuery])
    def list(self, request: Request) -> Response:
        """What has been used, added up. There is one page."""
        query = self.query(serializers.UsageQuery)
        if "project" in query:
            query["project"] = self.scope.within(self.organization(query)).project(query["project"])
        is_bounded = query.keys() & {"to", "subject", "invoice"}
        start = query.pop("from", None if is_bounded else months.start_of(timezone.now()))
        by, end = query.pop("group_by"), query.pop("to", None)
        sums = reports.summarize(self.get_queryset().filter(**query), by, start, end)
        return Response({"results": self.get_serializer(sums, many=True).data, "next": None})


class Balance(BillingViewSet):
    @extend_schema(parameters=[serializers.BalanceQuery], responses=serializers.BalanceSerializer)
    def retrieve(self, request: Request) -> Response:
        """This month's spend, and the credit that is left."""
        organization = self.organization(query := self.query(serializers.BalanceQuery))
        project = (
            self.scope.within(organization).project(query["project"], own=True)
            if "project" in query
            else None
        )
        balance = {
            "organization": organization.pk,
            "project": project and project.pk,
            "currency": settings.CURRENCY,
            "spend": caps.spent((project or organization).pk),
            "spend_cap": (project or organization).spend_cap,
            "credits": credits.balance(organization.pk),
        }
        return Response(serializers.BalanceSerializer(balance).data)


@extend_schema_view(list=extend_schema(parameters=[serializers.InvoiceQuery]))
class Invoices(ListModelMixin, RetrieveModelMixin, BillingViewSet, StateMachineViewSet):
    """One for each month. The draft takes usage until it is finalized, and never changes after that."""

    queryset = Invoice.objects.select_related("organization").prefetch_related("lines")
    serializer_class = serializers.InvoiceSerializer

    def filter_queryset(self, queryset: Any) -> Any:
        return queryset.filter(**self.query(serializers.InvoiceQuery)) if self.action == "list" else queryset

    @verb(ReasonInput, permission_classes=[IsStaff])
    def finalize(self, request: Request, id: str) -> Response:
        """Close its period now. A new draft takes the rest of the month."""
        return self.act(lifecycle.finalize, ReasonInput)

    @verb(ReasonInput, permission_classes=[IsStaff])
    def pay(self, request: Request, id: str) -> Response:
        """Record that it has been paid. The reason is the place for a reference."""
        return self.act(lifecycle.pay, ReasonInput)

    @verb(RequiredReasonInput, permission_classes=[IsStaff])
    def void(self, request: Request, id: str) -> Response:
        """Cancel a finalized invoice. Its usage is not charged again, and its credit goes back."""
        return self.act(lifecycle.void, RequiredReasonInput)

    @extend_schema(responses={(200, "text/html"): OpenApiTypes.STR})
    @action(["get"], detail=True, url_path="/html")
    def html(self, request: Request, id: str) -> HttpResponseBase:
        """As a page that stands alone."""
        return documents.page(self.get_object())

    @extend_schema(responses={(200, "application/pdf"): OpenApiTypes.BINARY})
    @action(["get"], detail=True, url_path="/pdf")
    def pdf(self, request: Request, id: str) -> HttpResponseBase:
        """As a PDF."""
        return documents.pdf(self.get_object())

    @extend_schema(responses={(200, "text/csv"): OpenApiTypes.STR})
    @action(["get"], detail=True, url_path="/csv")
    def csv(self, request: Request, id: str) -> HttpResponseBase:
        """Each row of usage behind its lines."""
        return documents.usage_csv(self.get_object())


@extend_schema_view(list=extend_schema(parameters=[serializers.OrganizationQuery]))
class Credits(ListModelMixin, RetrieveModelMixin, BillingViewSet):
    """The ledger of credit. An invoice uses what there is when it is finalized."""

    queryset = Credit.objects.all()
    serializer_class = serializers.CreditSerializer

    def get_permissions(self) -> list[HasKey]:
        return [IsStaff() if self.action == "create" else NoProjectKeys()]

    def filter_queryset(self, queryset: Any) -> Any:
        return queryset.filter(**self.query(serializers.OrganizationQuery))

    @extend_schema(request=serializers.CreditInput)
    def create(self, request: Request) -> Response:
        body = self.body(serializers.CreditInput)
        entry = credits.grant(
            self.organization(body).pk, body["amount"], reason=body["reason"], actor=self.scope.actor
        )
        return self.answer(entry, 201)


@extend_schema_view(list=extend_schema(parameters=[serializers.PriceQuery]))
class Prices(ListModelMixin, RetrieveModelMixin, ScopedViewSet):
    """The same for every organization. Each holds until the next of its meter starts."""

    queryset = Price.objects.all()
    serializer_class = serializers.PriceSerializer

    def get_permissions(self) -> list[HasKey]:
        return [IsStaff() if self.action in ("create", "destroy") else HasKey()]

    def get_queryset(self) -> Any:
        return Price.objects.filter(**self.query(serializers.PriceQuery))

    @extend_schema(request=serializers.PriceInput)
    def create(self, request: Request) -> Response:
        return self.answer(prices.set_price(**self.body(serializers.PriceInput), actor=self.scope.actor), 201)

    def destroy(self, request: Request, id: str) -> Response:
        """Withdraw one that has not started."""
        prices.withdraw(price := self.get_object())
        return self.answer(price)
