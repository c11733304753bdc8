import io
from datetime import timedelta
from decimal import Decimal

import pytest
from django.apps import apps
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Permission, User
from django.core import mail as django_mail
from django.db import IntegrityError, connection, transaction
from pypdf import PdfReader

from billing import lifecycle, models, rating
from billing.models import BillingInterval, Usage
from environments.kinds.sandboxes.models import Session
from environments.volumes.models import Volume
from kimo.core import mail
from kimo.core.db.connections import connection_scope
from kimo.core.models import Email
from kimo.ops.retention import delete_old
from tests.billing.conftest import APRIL, BY, SESSION, START
from tests.support.api import Invoice, status_and_code
from tests.support.runtimes import row_of
from tests.support.waiting import run_concurrently

INVALID = (409, "invalid_state_transition")


@pytest.fixture
def invoice(billing, staff):
    """Return a draft invoice for 12.00."""
    billing.end(billing.run_for(billing.session(), 1200))
    return Invoice.draft(staff)


def test_a_month_closes_automatically_after_the_grace_period_for_meters(
    invoice, billing, clock, staff, organization
):
    staff.create("members", email="owner@example.org", role="owner")
    clock.set(APRIL + timedelta(seconds=59)), billing.settle()
    assert (invoice["state"], invoice["number"], invoice["total"]) == ("draft", None, "12.00")

    clock.wait(1), billing.settle()
    assert (invoice["state"], invoice["number"], invoice["period_end"]) == (
        "finalized",
        1,
        "2031-04-01T00:00:00Z",
    )
    assert invoice.lines() == [(SESSION, "1200", "0.01", "12.00")]
    assert Invoice.draft(staff)["period_start"] == invoice["period_end"]

    clock.wait(14 * 86400), billing.settle()
    invoice.do("pay", reason="Transfer 4711")
    assert invoice.states() == ["draft", "finalized", "past_due", "paid"]
    assert staff.all("events", subject=invoice.id)[0]["type"] == "invoice.paid"
    assert [(each.to, "12.00 USD" in each.body) for each in Email.objects.all()] == [
        ("owner@example.org", True)
    ] * 2
    assert all(f"/admin/billing/invoice/{invoice.id}/" in each.body for each in Email.objects.all())
    mail.send(str(Email.objects.first().pk), "test")
    assert django_mail.outbox[0].attachments == [
        ("invoice-000001.pdf", staff.get(f"{invoice.path}/pdf").content, "application/pdf")
    ]


def test_months_in_which_kimo_was_down_each_get_their_invoice(billing, clock, api):
    row_of(api.volume(size_gib=3)).transition_to(Volume.finish, **BY)
    clock.set(APRIL.replace(month=6, day=2)), billing.settle(), billing.settle()

    found = sorted((each["period_start"][:7], each["number"], each["total"]) for each in api.all("invoices"))
    assert found == [
        ("2031-03", 1, "2.08"),
        ("2031-04", 2, "3.00"),
        ("2031-05", 3, "3.00"),
        ("2031-06", None, "0.10"),
    ]


def test_invalid_invoice_transitions_are_rejected(invoice, staff):
    def error_from(verb):
        return status_and_code(staff.post(f"{invoice.path}:{verb}", json={"reason": "Because"}))

    assert error_from("pay") == error_from("void") == INVALID
    invoice.do("finalize")
    assert error_from("finalize") == INVALID
    assert "reason" in invoice.do("void", 400, reason=" ")["error"]["fields"]
    assert invoice.do("void", reason="Wrong customer")["reason"] == "Wrong customer"
    assert error_from("pay") == error_from("void") == error_from("finalize") == INVALID


def test_an_empty_invoice_is_never_past_due(billing, clock, staff):
    (invoice := Invoice.draft(staff)).do("finalize")
    clock.wait(15 * 86400), billing.settle()

    assert invoice.states() == ["draft", "finalized", "paid"]


def test_billing_routes_enforce_staff_tenant_and_project_permissions(invoice, api, other_org_api):
    for verb in ("finalize", "pay", "void"):
        assert status_and_code(api.post(f"{invoice.path}:{verb}", json={"reason": "x"})) == (403, "forbidden")
    for path, body in [
        ("credits", {"amount": 1, "reason": "x"}),
        ("prices", {"meter": SESSION, "unit_price": 0}),
    ]:
        assert status_and_code(api.post(path, json=body)) == (403, "forbidden")
    for part in ("", "/trace", "/html", "/pdf", "/csv"):
        assert (
            api.get(invoice.path + part).status_code,
            other_org_api.get(invoice.path + part).status_code,
        ) == (
            200,
            404,
        )
    assert other_org_api.get("balance", params={"organization": invoice["organization"]}).status_code == 404
    assert other_org_api.all("usage", invoice=invoice.id) == []
    project_key = api.with_new_key(project="default")
    assert {
        project_key.get(path).status_code for path in ("invoices", "credits", "balance", "card", "charges")
    } == {403}


def test_two_workers_close_a_period_while_usage_arrives_across_its_end(billing, clock, staff):
    clock.set(APRIL - timedelta(seconds=100))
    session, march = billing.session(), Invoice.draft(staff)
    clock.wait(200)

    def close():
        lifecycle.apply_deadline(models.Invoice.objects.get(pk=march.id))

    def report_usage(first):
        for second in range(first, 200, 40):
            since = session.since + timedelta(seconds=second)
            rating.charge_reported_usage(
                "node-1", [rating.ReportedUsage(session.id, 1, since, since + timedelta(seconds=10))]
            )

    work = [close, close, *(lambda first=first: report_usage(first) for first in range(0, 40, 10))]
    assert run_concurrently(*(connection_scope()(each) for each in work)) == [None] * 6

    april = Invoice.draft(staff)
    assert [each["number"] for each in staff.all("invoices")] == [None, 1]
    assert march.states() == ["draft", "finalized"]
    assert Decimal(march["total"]) + Decimal(april["total"]) == 2
    assert sum(Decimal(row["amount"]) for row in march.rows()) == Decimal(march["total"]) <= 1
    spans = sorted((row["started_at"], row["ended_at"]) for each in (march, april) for row in each.rows())
    assert [end for _, end in spans[:-1]] == [start for start, _ in spans[1:]]


def test_late_usage_goes_on_the_next_invoice_at_the_price_of_its_time(billing, clock, staff):
    session = billing.run_for(billing.session(), 100)
    clock.wait(50), billing.end(session)
    (first := Invoice.draft(staff)).do("finalize")
    staff.create("prices", meter=SESSION, unit_price=9)

    billing.run_for(session, 1)

    second = Invoice.draft(staff)
    assert (first.lines(), second.lines()) == (
        [(SESSION, "100", "0.01", "1.00")],
        [(SESSION, "50", "0.01", "0.50")],
    )
    assert [row["late"] for each in (first, second) for row in each.rows()] == ["false", "true"]


def test_a_usage_row_is_split_at_the_end_of_the_billing_period(billing, clock, staff):
    session = billing.session()
    (
        clock.wait(5),
        Invoice.draft(staff).do("finalize"),
        billing.run_for(session, 2),
        billing.run_for(session, 1),
    )

    assert [(row["quantity"], row["late"]) for row in Invoice.draft(staff).rows()] == [
        ("5", "true"),
        ("3", "false"),
    ]


def test_a_void_invoice_says_so_and_no_longer_counts_against_a_cap(invoice, staff):
    staff.patch("projects/default", json={"spend_cap": 10}), invoice.do("finalize")
    assert staff.read("balance", project="default")["spend"] == "12.00"

    invoice.do("void", reason="A mistyped price")

    assert (staff.read("projects/default")["capped"], staff.read("balance")["spend"]) == (False, "0.00")
    assert "Invoice 000001 (void)" in staff.get(f"{invoice.path}/html").text
    assert [each["id"] for each in staff.all("invoices", number="000001")] == [invoice.id]


def test_ten_thousand_seconds_at_a_fraction_of_a_cent_are_rounded_once_for_each_line(
    billing, clock, staff, organization
):
    prices = {SESSION: "0.0000149", "tier2.session_s": "0.0000051"}
    for meter, price in prices.items():
        staff.create("prices", meter=meter, unit_price=price)
    owners = {
        "organization": organization,
        "project": organization.projects.get(),
        "size_bytes": 0,
        "generation": 1,
    }
    second = {"started_at": START, "ended_at": START + timedelta(seconds=1)}
    ids = [f"ses-{number}" for number in range(10_000)]
    BillingInterval.objects.bulk_create(
        BillingInterval(subject=subject, meter=list(prices)[number % 2], **owners, **second)
        for number, subject in enumerate(ids)
    )
    clock.wait(1)
    for first in range(0, len(ids), 1000):
        rating.charge_reported_usage(
            "node-1", [rating.ReportedUsage(each, 1, START, clock.now) for each in ids[first : first + 1000]]
        )

    (invoice := Invoice.draft(staff)).do("finalize")

    assert invoice.lines() == [
        (SESSION, "5000", "0.0000149", "0.07"),
        ("tier2.session_s", "5000", "0.0000051", "0.03"),
    ]
    rows = invoice.rows()
    assert (invoice["total"], len(rows), sum(Decimal(row["amount"]) for row in rows)) == (
        "0.10",
        10_000,
        Decimal("0.1"),
    )


def test_invoice_numbers_have_no_gaps_after_races_and_failures(staff, monkeypatch):
    for number in range(5):
        staff.create("organizations", name=f"Tenant {number}")
    drafts = list(models.Invoice.objects.all())
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(lifecycle, "DraftInvoices", lambda _: 1 / 0)
        lifecycle.finalize_invoice(drafts[0], actor="test")

    answers = run_concurrently(
        *(lambda each=each: staff.post(f"invoices/{each.pk}:finalize") for each in drafts * 2)
    )

    assert sorted(each.status_code for each in answers) == [200] * 6 + [409] * 6
    assert sorted(each["number"] for each in staff.all("invoices", state="finalized")) == [1, 2, 3, 4, 5, 6]


def test_the_database_itself_refuses_to_change_what_has_been_billed(invoice, staff):
    staff.create("credits", organization=invoice["organization"], amount=1, reason="Welcome")
    invoice.do("finalize")
    draft, before = Invoice.draft(staff), (staff.read(invoice.path), invoice.rows())
    usage = ", ".join(field.column for field in Usage._meta.concrete_fields[1:])

    def assert_rejected(statement):
        with pytest.raises(IntegrityError, match=r"closed invoice|ledger"), transaction.atomic():
            connection.cursor().execute(statement)

    for change in (
        "subtotal = 2, total = 1",
        "customer_name = 'X'",
        "number = 7",
        "reason = 'Another'",
        "state = 'draft', number = NULL",
    ):
        assert_rejected(f"UPDATE billing_invoice SET {change} WHERE number = 1")
    for table, column in [("line", "amount"), ("usage", "quantity"), ("credit", "amount")]:
        (
            assert_rejected(f"UPDATE billing_{table} SET {column} = 0"),
            assert_rejected(f"DELETE FROM billing_{table}"),
        )
    assert_rejected("DELETE FROM billing_invoice WHERE number = 1")
    assert_rejected(f"UPDATE billing_usage SET invoice_id = '{draft.id}'")
    assert_rejected(f"INSERT INTO billing_usage ({usage}) SELECT {usage} FROM billing_usage")
    assert (staff.read(invoice.path), invoice.rows()) == before
    invoice.do("void", reason="A mistake")
    assert_rejected("UPDATE billing_invoice SET reason = 'Another' WHERE number = 1")
    assert_rejected("UPDATE billing_invoice SET state = 'finalized' WHERE number = 1")


def test_a_finalized_invoice_is_unchanged_by_retention_renames_and_new_prices(billing, staff, settings):
    name, details = '=Çà & <img src="/x"> 株式会社', "1 <b>Main</b> St\n Жулинці"
    organization = f"organizations/{staff.read('me')['organization']}"
    staff.patch(organization, json={"name": name, "billing_details": details})
    staff.create("projects", name="=1+1")
    billing.end(session := billing.run_for(billing.session(project="=1+1"), 1200))
    (invoice := Invoice.draft(staff)).do("finalize")

    def documents():
        return [staff.get(invoice.path + part).content for part in ("", "/html", "/pdf", "/csv")]

    before, template = documents(), session["template"]
    billing.settle(), Session.objects.update(state="stopped", ended_at=billing.clock.now, due_at=None)
    billing.clock.wait(91 * 86400), delete_old()
    assert (Session.objects.count(), BillingInterval.objects.count()) == (0, 0)
    staff.create("prices", meter=SESSION, unit_price=5)
    staff.patch(organization, json={"name": "Other"}), staff.patch("projects/=1+1", json={"name": "other"})
    settings.SELLER = "Someone else"
    assert documents() == before

    (row,) = invoice.rows()
    assert (row["subject"], row["name"], row["project_name"], row["node"]) == (
        session.id,
        template,
        "'=1+1",
        "node-1",
    )
    assert (row["started_at"], row["ended_at"]) == (
        "2031-03-10T12:00:00.000000Z",
        "2031-03-10T12:20:00.000000Z",
    )
    assert b"&lt;img" in before[1]
    text = PdfReader(io.BytesIO(before[2])).pages[0].extract_text()
    assert [
        part
        for part in ("Invoice 000001", '=Çà & <img src="/x">', "<b>Main</b>", SESSION, "12.00")
        if part not in text
    ] == []
    assert staff.all("usage", invoice=invoice.id) == [
        {"meter": SESSION, "quantity": "1200", "amount": "12.00"}
    ]


def test_credit_is_used_by_invoices_and_refunded_when_an_invoice_is_voided(invoice, billing, staff, api):
    ours = {"organization": invoice["organization"]}
    staff.create("credits", **ours, amount="5", reason="Welcome")
    invoice.do("finalize")
    assert [invoice[name] for name in ("subtotal", "credits", "total")] == [
        "12.00",
        "5.00",
        "7.00",
    ]
    assert staff.post("credits", json=ours | {"amount": -1, "reason": "Back"}).status_code == 400
    assert staff.post("credits", json=ours | {"amount": "0.001", "reason": "Dust"}).status_code == 400
    invoice.do("void", reason="A mistake")

    billing.run_for(billing.session(), 300)
    covered = Invoice.draft(staff).do("finalize")

    assert (covered["state"], covered["total"], api.read("balance")["credits"]) == ("paid", "0.00", "2.00")
    assert sorted(Decimal(each["amount"]) for each in api.all("credits")) == [-5, -3, 5, 5]


def test_only_billing_staff_can_void_in_the_console_and_only_with_a_reason(invoice, client):
    create_permissions(apps.get_app_config("billing"), verbosity=0)
    invoice.do("finalize")
    page, user = f"/admin/billing/invoice/{invoice.id}", User.objects.create_user("helper", is_staff=True)
    client.force_login(user)
    assert {client.get(path).status_code for path in (f"{page}/pdf/", f"{page}/csv/", "/admin/spend/")} == {
        403
    }
    user.user_permissions.set(Permission.objects.filter(codename__in=["view_invoice", "change_invoice"]))

    assert client.post(f"{page}/void/", {"_form_submitted": "True", "reason": "No right"}).status_code == 403
    user.user_permissions.add(Permission.objects.get(codename="void_invoice"))
    client.post(f"{page}/void/", {"_form_submitted": "True", "reason": " "})
    assert invoice["state"] == "finalized"
    client.post(f"{page}/void/", {"_form_submitted": "True", "reason": "Sent twice"})
    assert [invoice.trace()[-1][name] for name in ("to", "reason", "actor")] == [
        "void",
        "Sent twice",
        "user:helper",
    ]
