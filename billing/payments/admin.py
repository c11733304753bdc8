from typing import Any

from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest

from billing.models import Invoice
from billing.payments import lifecycle
from billing.payments.buttons import can_be_charged, describe
from billing.payments.models import Charge
from kimo.console import forms, problems
from kimo.console.actions import Action, OwnerAction
from kimo.console.model_admins import StateMachineAdmin
from projects.access import MinRole, Scope


@admin.register(Charge)
class ChargeAdmin(StateMachineAdmin):
    icon, sidebar = "credit_card", ("Billing", 40)
    about = "A charge is one attempt to collect an invoice from the organization's saved card."
    seen_by, organization_column = MinRole.OWNER, "invoice__organization"
    list_display = ["id", "invoice", "state_label", "reason", "payment_intent", "created_at"]
    list_select_related = ["invoice"]
    search_fields = ["=id", "=payment_intent", "invoice__customer_name"]
    fields = list_display
    buttons = ["retry", "abandon"]
    made_from = "billing.Invoice"

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        """Return the charges that match the term, and those of the invoices that it finds."""
        matches, _ = super().get_search_results(request, queryset, search_term)
        invoices = self.admin_site.get_model_admin(Invoice)
        found, _ = invoices.get_search_results(request, Invoice.objects.all(), search_term)
        return matches | queryset.filter(invoice__in=found), False

    def problem_filter(self) -> Q:
        return problems.stuck(Charge)

    @OwnerAction(
        "Retry",
        lambda charge: f"Kimo tries the saved card again: {describe(charge.invoice.organization_id)}.",
        when=lambda charge: charge.state == Charge.State.FAILED and can_be_charged(charge.invoice),
    )
    def retry(self, charge: Charge, scope: Scope) -> Charge:
        return lifecycle.create_charge(charge.invoice, actor=scope.actor)

    abandon = Action(
        "Abandon",
        "Kimo stops tracking the charge. Check in Stripe whether it took money, and if not, cancel it there.",
        when=lambda charge: charge.is_transitional,
        form=forms.RequiredReasonForm,
        danger=True,
    ).calls(lifecycle.abandon_charge)
