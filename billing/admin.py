import re
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, ClassVar

from django.conf import settings
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db.models import Case, Exists, OuterRef, Q, QuerySet, Value, When
from django.http import HttpRequest, HttpResponseBase
from django.urls import reverse
from django.utils import timezone

from billing import caps, documents, lifecycle, meters, reports, serializers, spend_page, spend_panel  # noqa: F401 (the last two register themselves)
from billing.models import Credit, Invoice, Price
from billing.payments import buttons as cards
from billing.statements import get_statement
from kimo.console import forms, inputs
from kimo.console.actions import Action
from kimo.console.display import link, state_badge
from kimo.console.filters import OrganizationFilter
from kimo.console.model_admins import ConsoleAdmin, StateMachineAdmin
from kimo.core import money
from kimo.core.api.fields import Input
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
    fields = ["organization", "state_label", "reason", "amount"]
    buttons = ["save_card", "charge", "finalize", "pay", "void", "write_off"]
    sections = ["console/invoice.html"]

    def problem_filter(self) -> Q:
        return Q(state=Invoice.State.PAST_DUE)

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        """Look up "3", "Invoice 000003" or "Draft for May 2030" as such, and search for any other term."""
        term = search_term.strip()
        if number := re.fullmatch(r"(?:invoice\s*)?#?([0-9]{1,9})", term, re.IGNORECASE):
            return queryset.filter(number=int(number[1])), False
        with suppress(ValueError):
            month = datetime.strptime(term, "Draft for %B %Y").replace(tzinfo=UTC)
            return queryset.filter(
                number=None, period_start__year=month.year, period_start__month=month.month
            ), False
        return super().get_search_results(request, queryset, search_term)

    def get_urls(self) -> list[Any]:
        downloads = (self.route(f"<str:pk>/{name}/", name, self._download, name) for name in ("pdf", "csv"))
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

    save_card, charge = cards.save_button(when=lambda invoice: invoice.is_owed), cards.charge_button

    finalize = Action(
        "Finalize",
        "Its period closes now, and it can never be changed.",
        when=lambda i: i.is_draft,
        form=forms.ReasonForm,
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

    def _download(self, request: HttpRequest, pk: str, name: str) -> HttpResponseBase:
        """Return the invoice as a PDF or its usage as CSV, if the user may view the invoice."""
        if not self.has_view_permission(request):
            raise PermissionDenied
        invoice = self.get_object(request, pk)
        if name == "pdf":
            return documents.render_pdf(invoice)
        return documents.stream_usage_csv(invoice, self.reading_scope(request).find_hidden_ids())


UNIT_HELP = "For a second of compute, or a GiB-month of storage."


class RepriceInput(serializers.PriceInput):
    meter = None  # type: ignore[assignment]


class PriceChangeForm(forms.ConsoleForm):
    serializer_class: ClassVar[type[Input]] = RepriceInput
    unit_price = inputs.TextField(required=True, help_text=UNIT_HELP)
    starts_at = inputs.TextField(help_text="In UTC, as in 2030-01-31 18:00. Empty means now.")


class CorrectionInput(RepriceInput):
    starts_at = None  # type: ignore[assignment]


class PriceCorrectionForm(forms.ConsoleForm):
    serializer_class = CorrectionInput
    unit_price = inputs.TextField(required=True, help_text=UNIT_HELP)

    def prepare(self) -> None:
        self.initial = {"unit_price": money.format_decimal(self.instance.unit_price)}


class NewPriceForm(forms.CreateForm, PriceChangeForm):
    serializer_class = serializers.PriceInput
    is_in_an_organization = False
    field_order = ["meter"]
    meter = inputs.SelectField()

    def prepare(self) -> None:
        self.set_choices("meter", [("", "Choose one"), *((each, each) for each in meters.list_meters())])

    def create(self, **body: Any) -> Price:
        return lifecycle.set_price(**body, actor=self.scope.actor)


class PriceStateFilter(admin.SimpleListFilter):
    title = parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return [(state, state.capitalize()) for state in ("current", "coming", "past")]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset.filter(state=self.value()) if self.value() else queryset


@admin.register(Price)
class PriceAdmin(ConsoleAdmin):
    icon, sidebar = "sell", ("Billing", 50)
    about = "A price is the same for every organization, and applies until its meter's next price starts."
    create_form, seen_by = NewPriceForm, MinRole.PROJECT_MEMBER
    list_display = ["meter", "price", "hourly", "state", "starts_at"]
    fields = [*list_display, "set_by"]
    list_filter = [PriceStateFilter]
    ordering = ["meter", "-starts_at"]
    search_fields = ["meter"]
    buttons = ["reprice", "correct", "withdraw"]

    def rows(self, scope: Scope) -> QuerySet[Any]:
        """Return all prices, which belong to no organization."""
        return Price.objects.none() if scope.is_empty else Price.objects.all()

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        is_staff = self.reading_scope(request).staff
        return [name for name in super().get_fields(request, obj) if is_staff or name != "set_by"]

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

    @admin.display(description="For an hour")
    def hourly(self, price: Price) -> str:
        is_compute = meters.get_unit(price.meter) == "second"
        return money.format_with_currency(price.unit_price * 3600) if is_compute else "-"

    def state(self, price: Any) -> str:
        return state_badge(price.state)

    correct = Action(
        "Change price",
        "This corrects the coming price. Today's price stays as it is.",
        when=lambda price: not price.has_started,
        form=PriceCorrectionForm,
    ).calls(lifecycle.correct_price)

    @Action(
        "Change price",
        "Usage before the new price starts keeps the old price.",
        when=lambda price: price.has_started,
        form=PriceChangeForm,
    )
    def reprice(self, price: Price, scope: Scope, **terms: Any) -> Price:
        return lifecycle.set_price(price.meter, **terms, actor=scope.actor)

    @Action("Withdraw", "The previous price stays in effect.", when=lambda p: not p.has_started, danger=True)
    def withdraw(self, price: Price, scope: Scope) -> None:
        lifecycle.withdraw_price(price)


@admin.register(Credit)
class CreditAdmin(ConsoleAdmin):
    icon, sidebar = "redeem", ("Billing", 30)
    about = "Invoices use up credit before anything is owed. Staff give it on an organization's page."
    seen_by, made_from = MinRole.MEMBER, "projects.Organization"
    list_display = ["created_at", "organization", "amount", "reason", "invoice", "actor"]
    fields = list_display
    list_filter = [OrganizationFilter, "created_at"]
    list_select_related = ["organization", "invoice"]
    search_fields = ["organization__name", "=organization__id", "reason"]


class CreditGrantInput(serializers.CreditInput):
    organization = None  # type: ignore[assignment]


class CreditForm(forms.ConsoleForm):
    serializer_class = CreditGrantInput
    amount = inputs.TextField(required=True, help_text="Negative to take back.")
    reason = inputs.TextField(
        required=True,
    )


admin.site.unregister(Organization)


@admin.register(Organization)
class BilledOrganizationAdmin(OrganizationAdmin):
    """Adds spend and credit to the organization's page. The projects app cannot import billing."""

    fields = [*OrganizationAdmin.fields, "spend", "credit", "card"]
    fields_seen_by = {
        **OrganizationAdmin.fields_seen_by,
        "spend": MinRole.MEMBER,
        "credit": MinRole.MEMBER,
        "card": MinRole.OWNER,
    }
    buttons = [*OrganizationAdmin.buttons, "save_card"]
    more_buttons = ["give_credit", "remove_card", *OrganizationAdmin.more_buttons]

    @admin.display(description="Spend this month")
    def spend(self, organization: Organization) -> str:
        url = reverse("admin:spend", query={"organization": organization.pk})
        return link(url, money.format_with_currency(caps.get_spend(organization.pk)))

    def credit(self, organization: Organization) -> str:
        return f"{money.format_amount(reports.get_credit_balance(organization.pk))} {settings.CURRENCY}"

    def optional_fields(self, instance: Any) -> dict[str, object]:
        return super().optional_fields(instance) | {"card": cards.is_offered()}

    def card(self, organization: Organization) -> str:
        return cards.describe(organization.pk)

    save_card, remove_card = cards.save_button(), cards.remove_button

    @Action("Give credit", "The next invoices use it up.", form=CreditForm, permission="billing.add_credit")
    def give_credit(self, organization: Organization, scope: Scope, amount: Decimal, reason: str) -> None:
        lifecycle.grant_credit(organization.pk, amount, reason=reason, actor=scope.actor)
