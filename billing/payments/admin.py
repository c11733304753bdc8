from django.contrib import admin
from django.db.models import Q

from billing.payments import lifecycle
from billing.payments.models import Charge
from kimo.console import forms, problems
from kimo.console.actions import Action
from kimo.console.model_admins import StateMachineAdmin
from projects.access import MinRole


@admin.register(Charge)
class ChargeAdmin(StateMachineAdmin):
    icon, sidebar = "credit_card", ("Billing", 40)
    about = "A charge is one attempt to collect an invoice from the organization's saved card."
    seen_by, organization_column = MinRole.OWNER, "invoice__organization"
    list_display = ["id", "invoice", "state_label", "reason", "payment_intent", "created_at"]
    list_select_related = ["invoice"]
    search_fields = ["=id", "=payment_intent", "invoice__customer_name"]
    fields = list_display
    actions_detail = ["abandon"]

    def problem_filter(self) -> Q:
        return problems.stuck(Charge)

    abandon = Action(
        "Abandon",
        "Kimo stops tracking the charge. Check in Stripe whether it took money, and if not, cancel it there.",
        when=lambda charge: charge.is_transitional,
        form=forms.RequiredReasonForm,
        danger=True,
    ).calls(lifecycle.abandon_charge)
