"""The API for cards and charges, and Stripe's webhook. Stripe's SDK is imported on first use."""

from datetime import UTC, datetime

from django.core.validators import URLValidator
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from billing.api import BillingViewSet
from billing.models import Invoice
from billing.payments import lifecycle
from billing.payments.models import Charge, Customer
from billing.serializers import OrganizationQuery
from kimo.core import console_urls
from kimo.core.api.fields import ChoiceField, Filters, Input, MoneyField, NameField, OrNullField
from kimo.core.api.views import StateMachineViewSet, ViewSet, verb
from projects.auth import IsOwner, IsStaff
from projects.serializers import RequiredReasonInput
from projects.views import ResourceViewSet

RETURN_PAGES = {
    "saved": {"title": "Thank you", "message": "Your organization's page will show the card shortly."},
    "cancelled": {"title": "No card was saved", "message": "Nothing has changed."},
}


class CardInput(Input):
    organization = NameField(required=False, help_text="Staff only.")
    return_url = serializers.CharField(
        default="",
        max_length=2000,
        validators=[URLValidator(["http", "https"])],
        help_text="Where Stripe sends the browser afterwards.",
    )


class CardPageSerializer(serializers.Serializer):
    url = serializers.URLField()


class CardSerializer(serializers.Serializer):
    brand = serializers.CharField(allow_null=True)
    last4 = serializers.CharField(allow_null=True)
    exp_month = serializers.IntegerField(allow_null=True)
    exp_year = serializers.IntegerField(allow_null=True)


class SavedCardSerializer(serializers.Serializer):
    organization = serializers.CharField()
    card = CardSerializer(allow_null=True)


class ChargeInput(Input):
    invoice = NameField()


class ChargeQuery(Filters):
    invoice = NameField()
    state = ChoiceField(Charge.State.values)


class ChargeSerializer(serializers.ModelSerializer):
    amount = MoneyField(source="invoice.total")
    currency = serializers.CharField(source="invoice.currency")
    payment_intent = OrNullField()

    class Meta:
        model = Charge
        fields = (
            *("id", "invoice", "state", "reason", "amount", "currency", "payment_intent"),
            *("created_at", "changed_at"),
        )


class Cards(BillingViewSet):
    permission_classes = [IsOwner]
    repeatable = ("save",)

    @extend_schema(parameters=[OrganizationQuery], responses=SavedCardSerializer)
    def retrieve(self, request: Request) -> Response:
        """Return the card that invoices are charged to."""
        organization = self.get_organization(self.parse_query(OrganizationQuery))
        customer = Customer.objects.filter(organization=organization).first()
        return Response({"organization": organization.pk, "card": customer.card if customer else None})

    @extend_schema(request=CardInput, responses=CardPageSerializer)
    def save(self, request: Request) -> Response:
        """Return the URL of Stripe's page for entering a card, which will replace any saved card."""
        lifecycle.require_stripe()
        body = self.parse_body(CardInput)
        return Response({"url": lifecycle.start_card_setup(self.get_organization(body), body["return_url"])})

    @extend_schema(parameters=[OrganizationQuery], responses={200: SavedCardSerializer})
    def destroy(self, request: Request) -> Response:
        """Remove the card."""
        lifecycle.require_stripe()
        lifecycle.remove_card(self.get_organization(self.parse_query(OrganizationQuery)))
        return self.retrieve(request)


class Charges(ResourceViewSet, BillingViewSet, StateMachineViewSet):
    """A charge tries to collect an invoice by card. One starts at its `charge_at`, or with a new card."""

    queryset = Charge.objects.select_related("invoice")
    serializer_class = ChargeSerializer
    list_query = ChargeQuery
    permission_classes = [IsOwner]
    organization_column = "invoice__organization"

    @extend_schema(request=ChargeInput)
    def create(self, request: Request) -> Response:
        """Charge an unpaid invoice to the saved card again."""
        visible = self.scope.restrict(Invoice.objects.all())
        invoice = get_object_or_404(visible, pk=self.parse_body(ChargeInput)["invoice"])
        return self.respond(lifecycle.create_charge(invoice, actor=self.scope.actor), 201)

    @verb(RequiredReasonInput, permission_classes=[IsStaff])
    def abandon(self, request: Request, id: str) -> Response:
        """Fail a pending charge whose outcome Kimo cannot learn. Check it in Stripe first."""
        return self.run_action(lifecycle.abandon_charge, RequiredReasonInput)


@extend_schema(exclude=True)
class StripeEvents(ViewSet):
    """Stripe's webhook. Events may come twice, late or out of order, and Stripe retries after a 503."""

    authentication_classes = permission_classes = ()
    repeatable = ("receive",)

    def receive(self, request: Request) -> Response:
        """Verify a Stripe event, and then recheck its charge, forget its card or save its card."""
        lifecycle.require_stripe()
        from billing.payments import stripe_client

        match stripe_client.parse_event(request.body, request.headers.get("Stripe-Signature", "")):
            case {"data": {"object": {"object": "payment_intent", "id": str(intent)}}}:
                lifecycle.recheck_charge(intent)
            case {"type": "payment_method.detached", "data": {"object": {"id": str(method)}}}:
                lifecycle.forget_card(method)
            case {
                "type": "checkout.session.completed",
                "created": int(created),
                "data": {"object": {"mode": "setup", "customer": str(customer), "setup_intent": str(intent)}},
            }:
                lifecycle.save_card(customer, intent, datetime.fromtimestamp(created, UTC))
        return Response({"received": True})


def stripe_return_view(request: HttpRequest, outcome: str) -> HttpResponse:
    """Render the page that Stripe sends the browser to after card entry is saved or cancelled."""
    if outcome not in RETURN_PAGES:
        raise Http404
    link = {
        "url": console_urls.view_url("admin:projects_organization_changelist"),
        "text": "Back to the console",
    }
    return render(request, "gateway/message.html", {**RETURN_PAGES[outcome], "link": link})
