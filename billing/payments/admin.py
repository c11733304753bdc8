from django.contrib import admin

from billing.admin import RequiredReasonForm
from billing.payments import lifecycle
from billing.payments.models import Charge
from kimo.core.console import StateMachineAdmin, console_action


@admin.register(Charge)
class ChargeAdmin(StateMachineAdmin):
    list_display = ["id", "invoice", "state_label", "reason", "payment_intent", "created_at"]
    list_filter = ["state"]
    list_select_related = ["invoice"]
    search_fields = ["=id", "=payment_intent", "invoice__customer_name"]
    readonly_fields = fields = list_display
    actions_detail = ["abandon"]

    @console_action(
        "Abandon",
        "Kimo stops following it. See in Stripe whether it has taken money, and cancel it there if not.",
        when=lambda charge: charge.passing,
        form=RequiredReasonForm,
        danger=True,
    )
    def abandon(self, charge: Charge, actor: str, reason: str) -> None:
        lifecycle.abandon(charge, actor=actor, reason=reason)
