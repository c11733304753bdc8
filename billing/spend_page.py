"""The console's Spend page: a month's spend, day by day, as a stacked bar chart."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

from django import forms
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone
from unfold.widgets import UnfoldAdminSelectWidget as Select

from billing import caps, months, reports
from billing.models import Invoice, Usage
from kimo.console import sidebar
from kimo.console.scopes import scope_of
from kimo.core import money
from kimo.core.errors import TooLarge
from projects.access import MinRole, Scope
from projects.models import Organization, Project

# These can be told apart with the common kinds of colour blindness. The last is for the series OTHERS.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#999999")
OTHERS = "All others"
GRID_LINES = 4
GROUPINGS = [(name, name.capitalize()) for name in ("project", "meter", "organization")]


class SpendFilterForm(forms.Form):
    month = forms.ChoiceField(required=False, widget=Select)
    organization = forms.ModelChoiceField(
        Organization.objects.none(), required=False, empty_label="All", widget=Select
    )
    by = forms.ChoiceField(choices=GROUPINGS, required=False, widget=Select)

    def __init__(self, data: Any, scope: Scope) -> None:
        """Offer the organizations that the user can see, this month, and the months of their invoices."""
        super().__init__(data)
        organizations = scope.restrict(Organization.objects.order_by("name"))
        self.fields["organization"].queryset = organizations  # type: ignore[attr-defined]
        billed = {timezone.now(), *scope.restrict(Invoice.objects.all()).datetimes("period_start", "month")}
        names = {f"{moment:%Y-%m}": f"{moment:%B %Y}" for moment in billed}
        self.fields["month"].choices = sorted(names.items(), reverse=True)  # type: ignore[attr-defined]


def spend_view(request: HttpRequest) -> HttpResponse:
    """Render the spend chart for a member, or for staff who may see invoices."""
    scope = scope_of(request, MinRole.MEMBER, "billing.view_invoice", "billing.change_invoice")
    if scope.is_empty:
        raise PermissionDenied
    form = SpendFilterForm(request.GET, scope)
    context = {**admin.site.each_context(request), "title": "Spend", "form": form}
    if form.is_valid():
        try:
            context |= _build_report(scope, **form.cleaned_data)
        except TooLarge:
            form.add_error("by", "There are too many to draw. Choose one organization.")
    return render(request, "console/spend.html", context)


def _build_report(scope: Scope, month: str, organization: Organization | None, by: str) -> dict[str, Any]:
    """Return the template context for the spend in `month` (YYYY-MM, or empty for now), grouped `by`."""
    start = datetime.strptime(month, "%Y-%m").replace(tzinfo=UTC) if month else timezone.now()
    start, end, by = months.start_of(start), months.end_of(start), by or "project"
    usage, draft = reports.without_void(scope.restrict(Usage.objects.all())), None
    if organization:
        usage = usage.filter(organization=organization)
        draft = organization.invoices.filter(state=Invoice.State.DRAFT).order_by("period_start").last()
    sums = reports.sum_usage(usage, ["day", by], start, end)
    is_one_organization = bool(organization) or (not scope.staff and len(scope.grants) == 1)
    labels = _get_labels(by, {each[by] for each in sums}, is_one_organization=is_one_organization)
    days = [start.date() + timedelta(days=number) for number in range((end - start).days)]
    amounts = [(each["day"], each[by], each["amount"]) for each in sums if each["amount"]]
    owners = [organization.pk] if organization else scope.restrict(Organization.objects.all()).values("pk")
    total = money.format_with_currency(caps.sum_spend(owners, start))
    return {
        **_build_chart(days, amounts, labels),
        "total": total,
        "heading": f"{start:%B %Y}",
        "by": by,
        "draft": draft,
    }


def _get_labels(by: str, keys: set[str], *, is_one_organization: bool) -> dict[str, str]:
    """Return the names to show for these ids of organizations or projects. Meters get no entry."""
    if by == "organization":
        return dict(Organization.objects.filter(pk__in=keys).values_list("pk", "name"))
    projects = Project.objects.filter(pk__in=keys).values_list("pk", "name", "organization__name")
    return {pk: name if is_one_organization else f"{owner} / {name}" for pk, name, owner in projects}


def _build_chart(
    days: Iterable[date], amounts: list[tuple[date, str, Decimal]], labels: dict[str, str]
) -> dict[str, Any]:
    """Return the chart's axis scale, a stacked bar for each day, and legend (`parts`).

    Each amount has a day and a key. The largest keys get a colour each, and the others share one series.
    """
    totals: Any = Counter()
    for _, key, amount in amounts:
        totals[key] += amount
    ranked = [key for key, _ in totals.most_common()]
    series = {key: key if rank < len(COLOURS) - 1 else OTHERS for rank, key in enumerate(ranked)}
    colours = dict(zip(dict.fromkeys(series.values()), COLOURS, strict=False))
    stacks: Any = defaultdict(Counter)
    for day, key, amount in amounts:
        stacks[day][series[key]] += amount
    step = _round_up_step(max((stack.total() for stack in stacks.values()), default=Decimal(1)) / GRID_LINES)

    def describe(key: str, amount: Decimal, whole: Decimal) -> dict[str, str]:
        """Return the name, amount, percentage of `whole` and colour of a bar's segment or a legend's row."""
        share, colour = f"{100 * amount / whole:.1f}", colours[series.get(key, OTHERS)]
        return {
            "name": labels.get(key, key),
            "amount": money.format_with_currency(amount),
            "share": share,
            "colour": colour,
        }

    return {
        "scale": [money.format_amount(step * line) for line in range(GRID_LINES, -1, -1)],
        "bars": {
            day: [describe(key, stacks[day][key], step * GRID_LINES) for key in colours if stacks[day][key]]
            for day in days
        },
        "parts": [describe(key, totals[key], totals.total()) for key in ranked],
    }


def _round_up_step(number: Decimal) -> Decimal:
    """Round a positive number up to 1, 2 or 5 times a power of ten."""
    steps = (Decimal(digit).scaleb(number.adjusted()) for digit in (1, 2, 5, 10))
    return next(step for step in steps if step >= number)


def _may_read_invoices(request: HttpRequest) -> bool:
    return admin.site.get_model_admin(Invoice).has_view_permission(request)


sidebar.pages.append(
    sidebar.SidebarPage("Spend", "bar_chart", ("Billing", 10), "admin:spend", spend_view, _may_read_invoices)
)
