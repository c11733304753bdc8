"""An invoice as a page, as a PDF, and as the usage behind it. The API and the console serve the same."""

import csv
import io
from collections.abc import AsyncIterator, Iterable
from typing import Any

from django.http import HttpResponse, StreamingHttpResponse
from django.template.loader import render_to_string
from django.utils.text import slugify

from billing import meters
from billing.models import Invoice, Usage
from billing.statements import statement_of
from kimo.core import money
from kimo.core.api.waiting import readers
from kimo.core.db.connections import in_thread

CSV_COLUMNS = (
    *("meter", "unit_price", "quantity", "unit", "amount", "subject", "name", "project", "project_name"),
    *("started_at", "ended_at", "size_bytes", "node", "late"),
)
ROWS_AT_ONCE = 1000
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
MOMENT = "%Y-%m-%d %H:%M:%S"


def wording(invoice: Invoice) -> dict[str, Any]:
    """All of its text, so that the page and the PDF cannot differ."""
    statement = statement_of(invoice)
    facts = {"Period (UTC)": f"{invoice.period_start:{MOMENT}} to {invoice.period_end:{MOMENT}}"}
    if not invoice.is_draft:
        facts["Issued"] = f"{invoice.finalized_at:%Y-%m-%d}"
    if invoice.is_owed:
        facts["Pay by"] = f"{invoice.pay_by:%Y-%m-%d}"
    state, is_void = invoice.get_state_display(), invoice.state == Invoice.State.VOID
    facts |= {"State": f"{state}: {invoice.reason}" if is_void else state}
    sums = {"Subtotal": statement.subtotal, "Credits": 0 - statement.credits, "Total": statement.total}
    return {
        "title": f"{invoice} (void)" if is_void else str(invoice),
        "parties": {
            "From": statement.seller,
            "To": f"{statement.customer_name}\n{statement.customer_details}".strip(),
        },
        "facts": facts | {"Reference": invoice.pk},
        "columns": ["Meter", "Quantity", "Unit", "Unit price", f"Amount ({statement.currency})"],
        "lines": [
            [
                line.meter,
                money.plain(line.quantity),
                line.unit,
                money.written(line.unit_price),
                money.written(line.amount),
            ]
            for line in statement.lines
        ],
        "sums": {label: money.written(amount) for label, amount in sums.items()},
    }


def page(invoice: Invoice) -> HttpResponse:
    policy = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
    return HttpResponse(
        render_to_string("billing/invoice_page.html", {"paper": wording(invoice)}), headers=policy
    )


def pdf(invoice: Invoice) -> HttpResponse:
    from billing.pdf import draw  # Here, so that its library is loaded only if someone asks.

    return HttpResponse(draw(**wording(invoice)), headers=_download(invoice, "pdf", "application/pdf"))


def usage_csv(invoice: Invoice) -> StreamingHttpResponse:
    """A batch at a time, with no connection held in between."""
    names = invoice.project_names or dict(invoice.organization.projects.values_list("pk", "name"))

    def read(after: int) -> tuple[str, int | None]:
        rows = list(invoice.usage.filter(pk__gt=after).order_by("pk")[:ROWS_AT_ONCE])
        return _as_csv(_cells(row, invoice, names) for row in rows), rows[-1].pk if rows else None

    async def content() -> AsyncIterator[str]:
        yield _as_csv([CSV_COLUMNS])
        after: int | None = 0
        while after is not None:
            text, after = await in_thread(readers, read, after)
            yield text

    return StreamingHttpResponse(content(), headers=_download(invoice, "csv", "text/csv; charset=utf-8"))


def _cells(row: Usage, invoice: Invoice, project_names: dict[str, str]) -> list[object]:
    return [
        *(row.meter, money.written(row.unit_price), money.plain(row.quantity), meters.unit(row.meter)),
        *(money.plain(row.amount), row.subject, _inert(row.name)),
        *(row.project_id, _inert(project_names.get(row.project_id, ""))),
        *(f"{moment:%Y-%m-%dT%H:%M:%S.%fZ}" for moment in (row.started_at, row.ended_at)),
        *(row.size_bytes or "", _inert(row.node), str(row.started_at < invoice.period_start).lower()),
    ]


def _inert(text: str) -> str:
    """A spreadsheet would run it."""
    return f"'{text}" if text.startswith(FORMULA_STARTS) else text


def _as_csv(rows: Iterable[Iterable[object]]) -> str:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def _download(invoice: Invoice, suffix: str, content_type: str) -> dict[str, str]:
    disposition = f'attachment; filename="{slugify(str(invoice))}.{suffix}"'
    return {"Content-Type": content_type, "Content-Disposition": disposition, "Cache-Control": "no-store"}
