from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db.models import Case, Exists, OuterRef, QuerySet, Value, When
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404
from django.urls import path, reverse
from django.utils import timezone
from django.utils.html import format_html
from unfold.decorators import display
from unfold.forms import BaseDialogForm
from unfold.widgets import UnfoldAdminTextInputWidget

from billing import caps, credits, documents, lifecycle, meters, prices
from billing.models import Credit, Invoice, Price
from billing.statements import statement_of
from kimo.core import money
from kimo.core.console import MoneyField, ReadOnlyAdmin, StateMachineAdmin, console_action, page_of
from projects.admin import OrganizationAdmin, ReasonForm
from projects.models import Organization

State = Invoice.State


class RequiredReasonForm(BaseDialogForm):
    reason = forms.CharField(max_length=500, widget=UnfoldAdminTextInputWidget)


@admin.register(Invoice)
class InvoiceAdmin(StateMachineAdmin):
    list_display = ["invoice", "organization", "state_label", "period", "amount", "pay_by"]
    list_filter = ["state"]
    list_select_related = ["organization"]
    search_fields = ["=id", "organization__name", "=organization__id"]
    readonly_fields = fields = ["organization", "state_label", "reason"]
    actions_detail = ["finalize", "pay", "void"]
    change_form_outer_after_template = "console/invoice.html"

    def has_void_permission(self, request: HttpRequest, object_id: str | None = None) -> bool:
        return request.user.has_perm("billing.void_invoice")

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        if (term := search_term.strip()).isdecimal() and len(term) < 10:
            return queryset.filter(number=int(term)), False
        return super().get_search_results(request, queryset, search_term)

    def get_urls(self) -> list[Any]:
        downloads = {"pdf": documents.pdf, "csv": documents.usage_csv}
        return [
            *(
                path(
                    f"<object_id>/{name}/",
                    self.admin_site.admin_view(partial(self._download, make)),
                    name=f"billing_invoice_{name}",
                )
                for name, make in downloads.items()
            ),
            *super().get_urls(),
        ]

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], **kwargs: Any) -> Any:
        return super().render_change_form(
            request, context | {"paper": documents.wording(kwargs["obj"])}, **kwargs
        )

    @admin.display(ordering="number")
    def invoice(self, invoice: Invoice) -> str:
        return str(invoice)

    @admin.display(description="Period (UTC)", ordering="period_start")
    def period(self, invoice: Invoice) -> str:
        return f"{invoice.period_start:%Y-%m-%d %H:%M} to {invoice.period_end:%Y-%m-%d %H:%M}"

    @admin.display(description="Total")
    def amount(self, invoice: Invoice) -> str:
        figures = statement_of(invoice) if invoice.is_draft else invoice
        return f"{money.written(figures.total)} {figures.currency}"

    @console_action(
        "Finalize", "Its period closes now, and it can never be changed again.", when=lambda i: i.is_draft
    )
    def finalize(self, invoice: Invoice, actor: str) -> None:
        lifecycle.finalize(invoice, actor=actor)

    @console_action(
        "Record payment",
        "The reason is the place for a reference.",
        when=lambda i: i.is_owed,
        form=ReasonForm,
    )
    def pay(self, invoice: Invoice, actor: str, reason: str) -> None:
        lifecycle.pay(invoice, actor=actor, reason=reason)

    @console_action(
        "Void",
        "Nothing is owed for it, for good. The customer sees the reason.",
        when=lambda invoice: invoice.state == State.FINALIZED,
        form=RequiredReasonForm,
        danger=True,
        permission="void",
    )
    def void(self, invoice: Invoice, actor: str, reason: str) -> None:
        lifecycle.void(invoice, actor=actor, reason=reason)

    def _download(
        self, make: Callable[[Invoice], HttpResponseBase], request: HttpRequest, object_id: str
    ) -> HttpResponseBase:
        if not self.has_view_permission(request):
            raise PermissionDenied
        return make(get_object_or_404(self.get_queryset(request), pk=object_id))


class PriceChangeForm(BaseDialogForm):
    unit_price = MoneyField(min_value=0, help_text="For a second of compute, or a GiB-month of storage.")
    starts_at = forms.DateTimeField(
        required=False,
        widget=UnfoldAdminTextInputWidget,
        help_text="In UTC, as in 2030-01-31 18:00. Empty means now.",
    )


class StandingFilter(admin.SimpleListFilter):
    title = parameter_name = "standing"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return [(standing, standing.capitalize()) for standing in ("current", "coming", "past")]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset.filter(standing=self.value()) if self.value() else queryset


@admin.register(Price)
class PriceAdmin(ReadOnlyAdmin):
    list_display = fields = readonly_fields = ["meter", "price", "standing", "starts_at", "set_by"]
    list_filter = [StandingFilter]
    ordering = ["meter", "-starts_at"]
    search_fields = ["meter"]
    actions_detail = ["reprice", "withdraw"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        now = timezone.now()
        later = Price.objects.filter(
            meter=OuterRef("meter"), starts_at__gt=OuterRef("starts_at"), starts_at__lte=now
        )
        standing = Case(
            When(starts_at__gt=now, then=Value("coming")),
            When(Exists(later), then=Value("past")),
            default=Value("current"),
        )
        return super().get_queryset(request).annotate(standing=standing)

    @admin.display(ordering="unit_price")
    def price(self, price: Price) -> str:
        return f"{money.written(price.unit_price)} {settings.CURRENCY} a {meters.unit(price.meter)}"

    @display(label={"current": "success", "coming": "info"})
    def standing(self, price: Any) -> str:
        return price.standing

    @console_action(
        "Change price",
        "What is used before the new price starts keeps the old one.",
        when=lambda _: True,
        form=PriceChangeForm,
    )
    def reprice(self, price: Price, actor: str, **terms: Any) -> str:
        return page_of(prices.set_price(price.meter, **terms, actor=actor))

    @console_action("Withdraw", "The price before it goes on.", when=lambda p: not p.has_started, danger=True)
    def withdraw(self, price: Price, actor: str) -> str:
        prices.withdraw(price)
        return reverse("admin:billing_price_changelist")


@admin.register(Credit)
class CreditAdmin(ReadOnlyAdmin):
    """Credit is given on an organization's page."""

    list_display = fields = readonly_fields = [
        "created_at",
        "organization",
        "amount",
        "reason",
        "invoice",
        "actor",
    ]
    list_select_related = ["organization", "invoice"]
    search_fields = ["organization__name", "=organization__id", "reason"]


class CreditForm(RequiredReasonForm):
    amount = MoneyField(help_text="Negative to take back.")
    field_order = ["amount", "reason"]


admin.site.unregister(Organization)


@admin.register(Organization)
class CustomerAdmin(OrganizationAdmin):
    fields = readonly_fields = [*OrganizationAdmin.fields, "spend", "credit"]
    actions_detail = [*OrganizationAdmin.actions_detail, "give_credit"]

    def has_credit_permission(self, request: HttpRequest, object_id: str | None = None) -> bool:
        return request.user.has_perm("billing.add_credit")

    @admin.display(description="Spend this month")
    def spend(self, organization: Organization) -> str:
        link = '<a class="text-primary-600" href="{}?organization={}">{}</a>'
        return format_html(link, reverse("spend"), organization.pk, money.shown(caps.spent(organization.pk)))

    def credit(self, organization: Organization) -> str:
        return f"{money.written(credits.balance(organization.pk))} {settings.CURRENCY}"

    @console_action(
        "Give credit",
        "Its next invoices use it up.",
        when=lambda _: True,
        form=CreditForm,
        permission="credit",
    )
    def give_credit(self, organization: Organization, actor: str, amount: Decimal, reason: str) -> None:
        credits.grant(organization.pk, amount, reason=reason, actor=actor)
