from django.contrib import admin

from billing.payments.models import Charge
from kimo.core.console import StateMachineAdmin


@admin.register(Charge)
class ChargeAdmin(StateMachineAdmin):
    list_display = ["id", "invoice", "state_label", "reason", "payment_intent", "created_at"]
    list_filter = ["state"]
    list_select_related = ["invoice"]
    search_fields = ["=id", "=payment_intent", "invoice__customer_name"]
    readonly_fields = fields = list_display
