"""An invoice as an HTML page, as a PDF, and as a CSV file of its usage, for the API and the console."""

import csv
import io
from collections.abc import AsyncIterator, Collection, Iterable
from decimal import Decimal
from typing import Any

from django.http import HttpResponse, StreamingHttpResponse
from django.template.loader import render_to_string
from django.utils.text import slugify

from billing import meters
from billing.models import Invoice, Line, Usage
from billing.reports import HIDDEN_SUBJECT
from billing.statements import get_statement
from kimo.core import mail, money
from kimo.core.api.waiting import read_executor
from kimo.core.db.connections import in_thread

CSV_COLUMNS = (
    *("meter", "unit_price", "quantity", "unit", "amount", "subject", "name", "project", "project_name"),
    *("started_at", "ended_at", "size_bytes", "node", "late"),
)
CSV_BATCH_SIZE = 1000
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
TIME_FORMAT = "%Y-%m-%d %H:%M:%S"


def format_invoice(invoice: Invoice) -> dict[str, Any]:
    """Return all of the invoice's text by section. The page and the PDF share it, so they cannot differ."""
    statement, is_void = get_statement(invoice), invoice.state == Invoice.State.VOID
    details = {"Period (UTC)": f"{invoice.period_start:{TIME_FORMAT}} to {invoice.period_end:{TIME_FORMAT}}"}
    if not invoice.is_draft:
        details["Issued"] = f"{invoice.finalized_at:%Y-%m-%d}"
    if invoice.is_owed:
        details["Pay by"] = f"{invoice.pay_by:%Y-%m-%d}"
    state = invoice.get_state_display()
    details |= {"State": f"{state}: {invoice.reason}" if is_void else state, "Reference": invoice.pk}
    customer = f"{statement.customer_name}\n{statement.customer_details}".strip()
    totals = {"Subtotal": statement.subtotal, "Credits": 0 - statement.credits, "Total": statement.total}
    if invoice.state == Invoice.State.WRITTEN_OFF:
        note = invoice.credit_note
        details["State"] = (
            f"Written off, unpaid, by {str(note).lower()} of {note.created_at:%Y-%m-%d}: {note.reason}"
        )
        totals |= {"Written off": -note.amount, "Owed": Decimal(0)}
    is_cancelled = is_void or invoice.state == Invoice.State.WRITTEN_OFF
    return {
        "title": f"{invoice} ({state.lower()})" if is_cancelled else str(invoice),
        "details": {"From": statement.seller, "To": customer, **details},
        "columns": ["Meter", "Quantity", "Unit", "Unit price", f"Amount ({statement.currency})"],
        "lines": [_format_line(line) for line in statement.lines],
        "totals": {label: money.format_amount(amount) for label, amount in totals.items()},
    }


def render_html(invoice: Invoice) -> HttpResponse:
    html = render_to_string("billing/invoice_page.html", {"document": format_invoice(invoice)})
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return HttpResponse(html, headers={"Content-Security-Policy": policy})


def render_pdf(invoice: Invoice) -> HttpResponse:
    return HttpResponse(_draw_pdf(invoice), headers=_get_download_headers(invoice, "pdf", "application/pdf"))


def make_attachment(invoice_id: str) -> mail.Attachment:
    """Return the invoice's PDF, as it is now, for an email."""
    invoice = Invoice.objects.get(pk=invoice_id)
    return mail.Attachment(_get_filename(invoice, "pdf"), _draw_pdf(invoice), "application/pdf")


def _draw_pdf(invoice: Invoice) -> bytes:
    from billing.pdf import draw_invoice  # ReportLab is loaded only by a process that needs it.

    return draw_invoice(**format_invoice(invoice))


def stream_usage_csv(invoice: Invoice, hidden_ids: Collection[str] = ()) -> StreamingHttpResponse:
    """Return a CSV download of the invoice's usage rows. It reads in batches, with no connection between.

    The rows of the subjects in `hidden_ids` have no id and no name.
    """
    names = invoice.project_names or dict(invoice.organization.projects.values_list("pk", "name"))

    def read_batch(after_id: int) -> tuple[str, int | None]:
        """Return the next rows as CSV text, and the id of the last row, or None if there are no more."""
        rows = list(invoice.usage.filter(pk__gt=after_id).order_by("pk")[:CSV_BATCH_SIZE])
        for row in rows:
            if row.subject in hidden_ids:
                row.subject, row.name = HIDDEN_SUBJECT, ""
        return _format_csv(_format_usage(row, invoice, names) for row in rows), rows[-1].pk if rows else None

    async def generate_csv() -> AsyncIterator[str]:
        yield _format_csv([CSV_COLUMNS])
        after_id: int | None = 0
        while after_id is not None:
            text, after_id = await in_thread(read_executor, read_batch, after_id)
            yield text

    headers = _get_download_headers(invoice, "csv", "text/csv; charset=utf-8")
    return StreamingHttpResponse(generate_csv(), headers=headers)


def _format_line(line: Line) -> list[str]:
    unit_price, amount = money.format_amount(line.unit_price), money.format_amount(line.amount)
    return [line.meter, money.format_decimal(line.quantity), line.unit, unit_price, amount]


def _format_usage(row: Usage, invoice: Invoice, project_names: dict[str, str]) -> list[object]:
    """Return a usage row's cells in the order of CSV_COLUMNS."""
    is_late = row.started_at < invoice.period_start
    return [
        *(
            row.meter,
            money.format_amount(row.unit_price),
            money.format_decimal(row.quantity),
            meters.get_unit(row.meter),
        ),
        *(money.format_decimal(row.amount), row.subject, _escape_formula(row.name)),
        *(row.project_id, _escape_formula(project_names.get(row.project_id, ""))),
        *(f"{moment:%Y-%m-%dT%H:%M:%S.%fZ}" for moment in (row.started_at, row.ended_at)),
        *(row.size_bytes or "", _escape_formula(row.node), str(is_late).lower()),
    ]


def _escape_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.startswith(FORMULA_PREFIXES) else text


def _format_csv(rows: Iterable[Iterable[object]]) -> str:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def _get_filename(invoice: Invoice, suffix: str) -> str:
    return f"{slugify(str(invoice))}.{suffix}"


def _get_download_headers(invoice: Invoice, suffix: str, content_type: str) -> dict[str, str]:
    disposition = f'attachment; filename="{_get_filename(invoice, suffix)}"'
    return {"Content-Type": content_type, "Content-Disposition": disposition, "Cache-Control": "no-store"}
