"""The console's chart: a month's spend, day by day, in stacked bars."""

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
from unfold.widgets import UnfoldAdminSelectWidget

from billing import months, reports
from billing.models import Invoice, Usage
from kimo.console import sidebar
from kimo.console.permissions import Who, scope_of
from kimo.core import money
from kimo.core.errors import TooLarge
from projects.access import UserScope
from projects.models import Organization, Project

# They can be told apart with the common kinds of colour blindness. The last is for all the rest.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#999999")
REST = "All others"
GRID_LINES = 4


class Choices(forms.Form):
    month = forms.ChoiceField(required=False, widget=UnfoldAdminSelectWidget)
    organization = forms.ModelChoiceField(
        Organization.objects.none(),
        required=False,
        empty_label="All",
        widget=UnfoldAdminSelectWidget,
    )
    by = forms.ChoiceField(
        choices=[(name, name.capitalize()) for name in ("project", "meter", "organization")],
        required=False,
        widget=UnfoldAdminSelectWidget,
    )

    def __init__(self, data: Any, scope: UserScope) -> None:
        super().__init__(data)
        organizations = scope.limit(Organization.objects.order_by("name"), "pk")
        self.fields["organization"].queryset = organizations  # type: ignore[attr-defined]
        billed = {timezone.now(), *scope.limit(Invoice.objects.all()).datetimes("period_start", "month")}
        names = {f"{moment:%Y-%m}": f"{moment:%B %Y}" for moment in billed}
        self.fields["month"].choices = sorted(names.items(), reverse=True)  # type: ignore[attr-defined]


def spend_page(request: HttpRequest) -> HttpResponse:
    scope = scope_of(request, Who.MEMBER, "billing.view_invoice", "billing.change_invoice")
    if scope.is_empty:
        raise PermissionDenied
    form = Choices(request.GET, scope)
    context = {**admin.site.each_context(request), "title": "Spend", "form": form}
    if form.is_valid():
        try:
            context |= _report(scope, **form.cleaned_data)
        except TooLarge:
            form.add_error("by", "There are too many to draw. Choose one organization.")
    return render(request, "console/spend.html", context)


def _report(scope: UserScope, month: str, organization: Organization | None, by: str) -> dict[str, Any]:
    start = (
        datetime.strptime(month, "%Y-%m").replace(tzinfo=UTC) if month else months.start_of(timezone.now())
    )
    end, by = months.end_of(start), by or "project"
    owned = {"organization": organization} if organization else {}
    sums = reports.summarize(scope.limit(Usage.objects.filter(**owned)), ["day", by], start, end)
    is_one = bool(organization) or (not scope.staff and len(scope.roles) == 1)
    names = _names(by, {each[by] for each in sums}, is_one_organization=is_one)
    days = [start.date() + timedelta(days=number) for number in range((end - start).days)]
    return {
        **_chart(days, [(each["day"], each[by], each["amount"]) for each in sums if each["amount"]], names),
        "heading": f"{start:%B %Y}",
        "by": by,
        "draft": organization
        and organization.invoices.filter(state=Invoice.State.DRAFT).order_by("period_start").last(),
    }


def _names(by: str, keys: set[str], *, is_one_organization: bool) -> dict[str, str]:
    if by == "organization":
        return dict(Organization.objects.filter(pk__in=keys).values_list("pk", "name"))
    projects = Project.objects.filter(pk__in=keys).values_list("pk", "name", "organization__name")
    return {pk: name if is_one_organization else f"{owner} / {name}" for pk, name, owner in projects}


def _chart(
    days: Iterable[date], sums: list[tuple[date, str, Decimal]], names: dict[str, str]
) -> dict[str, Any]:
    totals: Any = Counter()
    for _, key, amount in sums:
        totals[key] += amount
    ranked = [key for key, _ in totals.most_common()]
    series = {key: key if rank < len(COLOURS) - 1 else REST for rank, key in enumerate(ranked)}
    colours = dict(zip(dict.fromkeys(series.values()), COLOURS, strict=False))
    stacks: Any = defaultdict(Counter)
    for day, key, amount in sums:
        stacks[day][series[key]] += amount
    step = _round_up(max((stack.total() for stack in stacks.values()), default=Decimal(1)) / GRID_LINES)

    def part(key: str, amount: Decimal, whole: Decimal) -> dict[str, str]:
        share, colour = f"{100 * amount / whole:.1f}", colours[series.get(key, REST)]
        return {"name": names.get(key, key), "amount": money.shown(amount), "share": share, "colour": colour}

    return {
        "total": money.shown(totals.total() or Decimal(0)),
        "scale": [money.written(step * line) for line in range(GRID_LINES, -1, -1)],
        "bars": {
            day: [part(key, stacks[day][key], step * GRID_LINES) for key in colours if stacks[day][key]]
            for day in days
        },
        "parts": [part(key, totals[key], totals.total()) for key in ranked],
    }


def _round_up(number: Decimal) -> Decimal:
    return next(
        step for digit in (1, 2, 5, 10) if (step := Decimal(digit).scaleb(number.adjusted())) >= number
    )


def _may_read_invoices(request: HttpRequest) -> bool:
    return admin.site.get_model_admin(Invoice).has_view_permission(request)


sidebar.pages.append(
    sidebar.Page("Spend", "bar_chart", ("Billing", 10), "admin:spend", spend_page, _may_read_invoices)
)
