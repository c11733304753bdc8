from decimal import Decimal
from functools import partial
from typing import Any

from django.conf import settings
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db.models import Case, Exists, OuterRef, Q, QuerySet, Value, When
from django.http import HttpRequest, HttpResponseBase
from django.urls import path, reverse
from django.utils import timezone

from billing import caps, documents, lifecycle, meters, reports, serializers, spend_page, spend_panel  # noqa: F401 (the last two register themselves)
from billing.models import Credit, Invoice, Price
from billing.statements import get_statement
from kimo.console import forms
from kimo.console.actions import Action
from kimo.console.display import link, state_badge
from kimo.console.filters import OrganizationFilter
from kimo.console.links import changelist_url
from kimo.console.model_admins import ConsoleAdmin, StateMachineAdmin
from kimo.core import money
from projects.access import MinRole, Scope
from projects.admin.tenancies import OrganizationAdmin
from projects.models import Organization


@admin.register(Invoice)
class InvoiceAdmin(StateMachineAdmin):
    icon, sidebar = "receipt_long", ("Billing", 20)
    about = "An organization has one invoice for each month. It is a draft until the month is over."
    seen_by = MinRole.MEMBER
    list_display = ["invoice", "organization", "state_label", "period", "amount", "pay_by"]
    list_select_related = ["organization"]
    search_fields = ["=id", "organization__name", "=organization__id"]
    fields = ["organization", "state_label", "reason"]
    actions_detail = ["finalize", "pay", "void", "write_off"]
    change_form_outer_after_template = "console/invoice.html"

    def problem_filter(self) -> Q:
        return Q(state=Invoice.State.PAST_DUE)

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        """Look a short number up as an invoice number, and search for any other term as usual."""
        if (term := search_term.strip()).isdecimal() and len(term) < 10:
            return queryset.filter(number=int(term)), False
        return super().get_search_results(request, queryset, search_term)

    def get_urls(self) -> list[Any]:
        """Return the admin's URLs, preceded by those of an invoice's PDF and CSV downloads."""
        downloads = []
        for name in ("pdf", "csv"):
            view = self.admin_site.admin_view(partial(self._download, name))
            downloads.append(path(f"<object_id>/{name}/", view, name=f"billing_invoice_{name}"))
        return [*downloads, *super().get_urls()]

    def page_context(self, request: HttpRequest, instance: Invoice) -> dict[str, Any]:
        return {"document": documents.format_invoice(instance)}

    @admin.display(ordering="number")
    def invoice(self, invoice: Invoice) -> str:
        return str(invoice)

    @admin.display(description="Period (UTC)", ordering="period_start")
    def period(self, invoice: Invoice) -> str:
        return f"{invoice.period_start:%Y-%m-%d %H:%M} to {invoice.period_end:%Y-%m-%d %H:%M}"

    @admin.display(description="Total")
    def amount(self, invoice: Invoice) -> str:
        figures = get_statement(invoice) if invoice.is_draft else invoice
        return f"{money.format_amount(figures.total)} {figures.currency}"

    finalize = Action(
        "Finalize", "Its period closes now, and it can never be changed.", when=lambda i: i.is_draft
    ).calls(lifecycle.finalize_invoice)

    pay = Action(
        "Record payment", "A reference goes in Reason.", when=lambda i: i.is_owed, form=forms.ReasonForm
    ).calls(lifecycle.pay_invoice)

    void = Action(
        "Void",
        "The invoice is cancelled permanently. The customer sees the reason.",
        when=lambda invoice: invoice.state == Invoice.State.FINALIZED,
        form=forms.RequiredReasonForm,
        danger=True,
        permission="billing.void_invoice",
    ).calls(lifecycle.void_invoice)
    write_off = Action(
        "Write off",
        "Nothing more is owed, and a credit note records that. The customer sees the reason.",
        when=lambda invoice: invoice.state == Invoice.State.PAST_DUE,
        form=forms.RequiredReasonForm,
        danger=True,
        permission="billing.void_invoice",
    ).calls(lifecycle.write_off_invoice)

    def _download(self, file_type: str, request: HttpRequest, object_id: str) -> HttpResponseBase:
        """Return the invoice as a PDF or its usage as CSV, if the user may view the invoice."""
        if not self.has_view_permission(request):
            raise PermissionDenied
        invoice = self.get_object(request, object_id)
        if file_type == "pdf":
            return documents.render_pdf(invoice)
        return documents.stream_usage_csv(invoice, self.reading_scope(request).find_hidden_ids())


class RepriceInput(serializers.PriceInput):
    meter = None  # type: ignore[assignment]


class PriceChangeForm(forms.ConsoleForm):
    serializer_class = RepriceInput
    unit_price = forms.TextField(help_text="For a second of compute, or a GiB-month of storage.")
    starts_at = forms.TextField(required=False, help_text="In UTC, as in 2030-01-31 18:00. Empty means now.")


class PriceStateFilter(admin.SimpleListFilter):
    title = parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return [(state, state.capitalize()) for state in ("current", "coming", "past")]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset.filter(state=self.value()) if self.value() else queryset


@admin.register(Price)
class PriceAdmin(ConsoleAdmin):
    icon, sidebar = "sell", ("Staff", 20)
    about = "A price is the same for every organization, and applies until its meter's next price starts."
    list_display = fields = ["meter", "price", "state", "starts_at", "set_by"]
    list_filter = [PriceStateFilter]
    ordering = ["meter", "-starts_at"]
    search_fields = ["meter"]
    actions_detail = ["reprice", "withdraw"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        """Return the prices, each annotated with its `state`: coming, current or past."""
        now = timezone.now()
        later = Price.objects.filter(meter=OuterRef("meter"), starts_at__gt=OuterRef("starts_at"))
        state = Case(
            When(starts_at__gt=now, then=Value("coming")),
            When(Exists(later.filter(starts_at__lte=now)), then=Value("past")),
            default=Value("current"),
        )
        return super().get_queryset(request).annotate(state=state)

    @admin.display(ordering="unit_price")
    def price(self, price: Price) -> str:
        return f"{money.format_amount(price.unit_price)} {settings.CURRENCY} a {meters.get_unit(price.meter)}"

    def state(self, price: Any) -> str:
        return state_badge(price.state)

    @Action("Change price", "Usage before the new price starts keeps the old price.", form=PriceChangeForm)
    def reprice(self, price: Price, scope: Scope, **terms: Any) -> Price:
        return lifecycle.set_price(price.meter, **terms, actor=scope.actor)

    @Action("Withdraw", "The previous price stays in effect.", when=lambda p: not p.has_started, danger=True)
    def withdraw(self, price: Price, scope: Scope) -> str:
        lifecycle.withdraw_price(price)
        return changelist_url(Price)


@admin.register(Credit)
class CreditAdmin(ConsoleAdmin):
    icon, sidebar = "redeem", ("Billing", 30)
    about = "Invoices use up credit before anything is owed. Staff give it on an organization's page."
    seen_by = MinRole.MEMBER
    list_display = ["created_at", "organization", "amount", "reason", "invoice", "actor"]
    fields = list_display
    list_filter = [OrganizationFilter, "created_at"]
    list_select_related = ["organization", "invoice"]
    search_fields = ["organization__name", "=organization__id", "reason"]


class CreditGrantInput(serializers.CreditInput):
    organization = None  # type: ignore[assignment]


class CreditForm(forms.ConsoleForm):
    serializer_class = CreditGrantInput
    amount = forms.TextField(help_text="Negative to take back.")
    reason = forms.TextField()


admin.site.unregister(Organization)


@admin.register(Organization)
class BilledOrganizationAdmin(OrganizationAdmin):
    """Adds spend and credit to the organization's page. The projects app cannot import billing."""

    fields = [*OrganizationAdmin.fields, "spend", "credit"]
    fields_seen_by = dict.fromkeys(["spend", "credit"], MinRole.MEMBER)
    actions_detail = [*OrganizationAdmin.actions_detail, "give_credit"]

    @admin.display(description="Spend this month")
    def spend(self, organization: Organization) -> str:
        url = reverse("admin:spend", query={"organization": organization.pk})
        return link(url, money.format_with_currency(caps.get_spend(organization.pk)))

    def credit(self, organization: Organization) -> str:
        return f"{money.format_amount(reports.get_credit_balance(organization.pk))} {settings.CURRENCY}"

    @Action("Give credit", "The next invoices use it up.", form=CreditForm, permission="billing.add_credit")
    def give_credit(self, organization: Organization, scope: Scope, amount: Decimal, reason: str) -> None:
        lifecycle.grant_credit(organization.pk, amount, reason=reason, actor=scope.actor)
