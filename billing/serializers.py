from typing import Any

from django.conf import settings
from rest_framework import serializers

from billing import meters, reports
from billing.models import Credit, CreditNote, Invoice, Price
from billing.statements import get_statement
from kimo.core import money
from kimo.core.api.fields import ChoiceField, Filters, Input, MomentField, MoneyField, NameField


class QuantityField(MoneyField):
    def to_representation(self, value: Any) -> str:
        return money.format_decimal(value)


class MeterField(ChoiceField):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(meters.list_meters(), **kwargs)


class OrganizationQuery(Filters):
    organization = NameField(help_text="An organization's id. Staff only.")


class UsageQuery(OrganizationQuery):
    subject = NameField(help_text="The id of a workload, snapshot or volume.")
    project = NameField()
    invoice = NameField()
    meter = NameField(source="meter__iexact")
    group_by = serializers.CharField(
        default="meter", help_text=f"Any of {', '.join(reports.GROUPS)}, with commas between them."
    )

    def get_fields(self) -> dict[str, serializers.Field]:
        default = "With no `to`, `subject` or `invoice`, the start of this month."
        return super().get_fields() | {
            "from": MomentField(required=False, help_text=default),
            "to": MomentField(required=False, help_text="The end of the range, exclusive."),
        }

    def validate_group_by(self, text: str) -> list[str]:
        """Return the distinct group names in a list that is separated by commas or spaces."""
        names = list(dict.fromkeys(text.lower().replace(",", " ").split()))
        if not names or not reports.GROUPS.keys() >= set(names):
            raise serializers.ValidationError(f"Choose from: {', '.join(reports.GROUPS)}.")
        return names

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        if "from" in data and "to" in data and data["from"] > data["to"]:
            raise serializers.ValidationError({"to": "Cannot be before `from`."})
        return data


class UsageSerializer(serializers.Serializer):
    organization = serializers.CharField(required=False)
    project = serializers.CharField(required=False)
    subject = serializers.CharField(required=False)
    day = serializers.DateField(required=False)
    meter = serializers.CharField(required=False)
    quantity = QuantityField(allow_null=True, help_text="Null unless it is grouped by meter.")
    amount = MoneyField()


class BalanceQuery(OrganizationQuery):
    project = NameField(help_text="Show this project's spend and cap instead.")


class BalanceSerializer(serializers.Serializer):
    organization = serializers.CharField()
    project = serializers.CharField(allow_null=True)
    currency = serializers.CharField()
    spend = MoneyField(help_text="This month's spend, before credits.")
    spend_cap = MoneyField(allow_null=True)
    credits = MoneyField(help_text="The credit that is left for future invoices.")


class LineSerializer(serializers.Serializer):
    meter = serializers.CharField()
    unit = serializers.CharField()
    quantity = QuantityField()
    unit_price = MoneyField()
    amount = MoneyField()


class CreditNoteSerializer(serializers.ModelSerializer):
    amount = MoneyField()

    class Meta:
        model = CreditNote
        fields = ("id", "number", "amount", "reason", "actor", "created_at")


class InvoiceSerializer(serializers.ModelSerializer):
    """A draft's figures are as of now."""

    currency = serializers.CharField(source="statement.currency")
    seller = serializers.CharField(source="statement.seller")
    customer_name = serializers.CharField(source="statement.customer_name")
    customer_details = serializers.CharField(source="statement.customer_details")
    lines = LineSerializer(source="statement.lines", many=True)
    subtotal = MoneyField(source="statement.subtotal")
    credits = MoneyField(source="statement.credits")
    total = MoneyField(source="statement.total")
    credit_note = CreditNoteSerializer(allow_null=True, help_text="What has written it off, if anything has.")

    class Meta:
        model = Invoice
        fields = (
            *("id", "organization", "number", "state", "reason", "period_start", "period_end"),
            *("seller", "customer_name", "customer_details", "currency", "lines", "subtotal", "credits"),
            *("total", "credit_note", "finalized_at", "charge_at", "pay_by", "created_at", "changed_at"),
        )

    def to_representation(self, invoice: Any) -> dict[str, Any]:
        invoice.statement = get_statement(invoice)
        return super().to_representation(invoice)


class InvoiceQuery(OrganizationQuery):
    state = ChoiceField(Invoice.State.values)
    number = serializers.IntegerField()


class CreditInput(Input):
    organization = NameField(help_text="The organization's id.")
    amount = MoneyField(min_value=None, help_text="Negative to take back.")
    reason = serializers.CharField(max_length=500)


class CreditSerializer(serializers.ModelSerializer):
    amount = MoneyField(min_value=None)

    class Meta:
        model = Credit
        fields = ("id", "organization", "amount", "reason", "actor", "invoice", "created_at")


class PriceInput(Input):
    meter = MeterField()
    unit_price = MoneyField()
    starts_at = MomentField(required=False, help_text="Now, unless a later time is given.")


class PriceQuery(Filters):
    meter = NameField(source="meter__iexact")


class PriceSerializer(serializers.ModelSerializer):
    unit = serializers.SerializerMethodField()
    unit_price = MoneyField()
    currency = serializers.SerializerMethodField()

    class Meta:
        model = Price
        fields = ("id", "meter", "unit", "unit_price", "currency", "starts_at", "created_at")

    def get_unit(self, price: Price) -> str:
        return meters.get_unit(price.meter)

    def get_currency(self, price: Price) -> str:
        return settings.CURRENCY
