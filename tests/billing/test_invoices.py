import io
from datetime import timedelta
from decimal import Decimal

import pytest
from django.apps import apps
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Permission, User
from django.db import IntegrityError, connection, transaction
from pypdf import PdfReader

from billing import lifecycle, models, rating
from billing.models import BillingInterval, Usage
from environments.kinds.sandboxes.models import Session
from environments.volumes.models import Volume
from kimo.core.db.connections import connection_scope
from kimo.core.models import Email
from kimo.ops.retention import delete_old
from tests.billing.conftest import APRIL, BY, SESSION, START
from tests.support.api import Invoice, refusal
from tests.support.runtimes import row_of
from tests.support.waiting import at_once

INVALID = (409, "invalid_state_transition")


@pytest.fixture
def invoice(books, staff):
    """A draft for 12.00."""
    books.end(books.run_for(books.session(), 1200))
    return Invoice.draft(staff)


def test_a_month_closes_by_itself_once_the_meters_have_had_their_time(
    invoice, books, clock, staff, organization
):
    staff.create("members", email="owner@example.org", role="owner")
    clock.set(APRIL + timedelta(seconds=59)), books.keep()
    assert (invoice["state"], invoice["number"], invoice["total"]) == ("draft", None, "12.00")

    clock.wait(1), books.keep()
    assert (invoice["state"], invoice["number"], invoice["period_end"]) == (
        "finalized",
        1,
        "2031-04-01T00:00:00Z",
    )
    assert invoice.lines() == [(SESSION, "1200", "0.01", "12.00")]
    assert Invoice.draft(staff)["period_start"] == invoice["period_end"]

    clock.wait(14 * 86400), books.keep()
    invoice.do("pay", reason="Transfer 4711")
    assert invoice.states() == ["draft", "finalized", "past_due", "paid"]
    assert staff.all("events", subject=invoice.id)[0]["type"] == "invoice.paid"
    assert [(each.to, "12.00 USD" in each.body) for each in Email.objects.all()] == [
        ("owner@example.org", True)
    ] * 2


def test_months_in_which_kimo_was_down_each_get_their_invoice(books, clock, api):
    row_of(api.volume(size_gib=3)).transition_to(Volume.finish, **BY)
    clock.set(APRIL.replace(month=6, day=2)), books.keep(), books.keep()

    found = sorted((each["period_start"][:7], each["number"], each["total"]) for each in api.all("invoices"))
    assert found == [
        ("2031-03", 1, "2.08"),
        ("2031-04", 2, "3.00"),
        ("2031-05", 3, "3.00"),
        ("2031-06", None, "0.10"),
    ]


def test_other_arrows_are_refused(invoice, staff):
    def asked(verb):
        return refusal(staff.post(f"{invoice.path}:{verb}", json={"reason": "Because"}))

    assert asked("pay") == asked("void") == INVALID
    invoice.do("finalize")
    assert asked("finalize") == INVALID
    assert "reason" in invoice.do("void", 400, reason=" ")["error"]["fields"]
    assert invoice.do("void", reason="Wrong customer")["reason"] == "Wrong customer"
    assert asked("pay") == asked("void") == asked("finalize") == INVALID


def test_an_empty_invoice_is_never_past_due(books, clock, staff):
    (invoice := Invoice.draft(staff)).do("finalize")
    clock.wait(15 * 86400), books.keep()

    assert invoice.states() == ["draft", "finalized", "paid"]


def test_who_may_see_and_do_what(invoice, api, stranger):
    for verb in ("finalize", "pay", "void"):
        assert refusal(api.post(f"{invoice.path}:{verb}", json={"reason": "x"})) == (403, "forbidden")
    for path, body in [
        ("credits", {"amount": 1, "reason": "x"}),
        ("prices", {"meter": SESSION, "unit_price": 0}),
    ]:
        assert refusal(api.post(path, json=body)) == (403, "forbidden")
    for part in ("", "/trace", "/html", "/pdf", "/csv"):
        assert (api.get(invoice.path + part).status_code, stranger.get(invoice.path + part).status_code) == (
            200,
            404,
        )
    assert stranger.get("balance", params={"organization": invoice["organization"]}).status_code == 404
    assert stranger.all("usage", invoice=invoice.id) == []
    narrow = api.with_new_key(project="default")
    assert {
        narrow.get(path).status_code for path in ("invoices", "credits", "balance", "card", "charges")
    } == {403}


def test_two_workers_close_a_period_while_usage_arrives_across_its_end(books, clock, staff):
    clock.set(APRIL - timedelta(seconds=100))
    session, march = books.session(), Invoice.draft(staff)
    clock.wait(200)

    def close():
        lifecycle.apply_deadline(models.Invoice.objects.get(pk=march.id))

    def arrive(first):
        for second in range(first, 200, 40):
            since = session.since + timedelta(seconds=second)
            rating.charge_reported_usage(
                "node-1", [rating.ReportedUsage(session.id, 1, since, since + timedelta(seconds=10))]
            )

    work = [close, close, *(lambda first=first: arrive(first) for first in range(0, 40, 10))]
    assert at_once(*(connection_scope()(each) for each in work)) == [None] * 6

    april = Invoice.draft(staff)
    assert [each["number"] for each in staff.all("invoices")] == [None, 1]
    assert march.states() == ["draft", "finalized"]
    assert Decimal(march["total"]) + Decimal(april["total"]) == 2
    assert sum(Decimal(row["amount"]) for row in march.rows()) == Decimal(march["total"]) <= 1
    spans = sorted((row["started_at"], row["ended_at"]) for each in (march, april) for row in each.rows())
    assert [end for _, end in spans[:-1]] == [start for start, _ in spans[1:]]


def test_late_usage_goes_on_the_next_invoice_at_the_price_of_its_time(books, clock, staff):
    session = books.run_for(books.session(), 100)
    clock.wait(50), books.end(session)
    (first := Invoice.draft(staff)).do("finalize")
    staff.create("prices", meter=SESSION, unit_price=9)

    books.run_for(session, 1)

    second = Invoice.draft(staff)
    assert (first.lines(), second.lines()) == (
        [(SESSION, "100", "0.01", "1.00")],
        [(SESSION, "50", "0.01", "0.50")],
    )
    assert [row["late"] for each in (first, second) for row in each.rows()] == ["false", "true"]


def test_a_row_is_late_for_all_of_its_time_or_for_none(books, clock, staff):
    session = books.session()
    clock.wait(5), Invoice.draft(staff).do("finalize"), books.run_for(session, 2), books.run_for(session, 1)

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
    books, clock, staff, organization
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


def test_numbers_have_no_gaps_through_races_and_failures(staff, monkeypatch):
    for number in range(5):
        staff.create("organizations", name=f"Tenant {number}")
    drafts = list(models.Invoice.objects.all())
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(lifecycle, "DraftInvoices", lambda _: 1 / 0)
        lifecycle.finalize_invoice(drafts[0], actor="test")

    answers = at_once(*(lambda each=each: staff.post(f"invoices/{each.pk}:finalize") for each in drafts * 2))

    assert sorted(each.status_code for each in answers) == [200] * 6 + [409] * 6
    assert sorted(each["number"] for each in staff.all("invoices", state="finalized")) == [1, 2, 3, 4, 5, 6]


def test_the_database_itself_refuses_to_change_what_has_been_billed(invoice, staff):
    staff.create("credits", organization=invoice["organization"], amount=1, reason="Welcome")
    invoice.do("finalize")
    draft, before = Invoice.draft(staff), (staff.read(invoice.path), invoice.rows())
    usage = ", ".join(field.column for field in Usage._meta.concrete_fields[1:])

    def refuses(statement):
        with pytest.raises(IntegrityError, match=r"closed invoice|ledger"), transaction.atomic():
            connection.cursor().execute(statement)

    for change in (
        "subtotal = 2, total = 1",
        "customer_name = 'X'",
        "number = 7",
        "reason = 'Another'",
        "state = 'draft', number = NULL",
    ):
        refuses(f"UPDATE billing_invoice SET {change} WHERE number = 1")
    for table, column in [("line", "amount"), ("usage", "quantity"), ("credit", "amount")]:
        refuses(f"UPDATE billing_{table} SET {column} = 0"), refuses(f"DELETE FROM billing_{table}")
    refuses("DELETE FROM billing_invoice WHERE number = 1")
    refuses(f"UPDATE billing_usage SET invoice_id = '{draft.id}'")
    refuses(f"INSERT INTO billing_usage ({usage}) SELECT {usage} FROM billing_usage")
    assert (staff.read(invoice.path), invoice.rows()) == before
    invoice.do("void", reason="A mistake")
    refuses("UPDATE billing_invoice SET reason = 'Another' WHERE number = 1")
    refuses("UPDATE billing_invoice SET state = 'finalized' WHERE number = 1")


def test_it_is_the_same_after_its_sessions_are_removed_and_all_else_has_changed(books, staff, settings):
    name, details = '=Çà & <img src="/x"> 株式会社', "1 <b>Main</b> St\n Жулинці"
    organization = f"organizations/{staff.read('me')['organization']}"
    staff.patch(organization, json={"name": name, "billing_details": details})
    staff.create("projects", name="=1+1")
    books.end(session := books.run_for(books.session(project="=1+1"), 1200))
    (invoice := Invoice.draft(staff)).do("finalize")

    def papers():
        return [staff.get(invoice.path + part).content for part in ("", "/html", "/pdf", "/csv")]

    before, template = papers(), session["template"]
    books.keep(), Session.objects.update(state="stopped", ended_at=books.clock.now, due_at=None)
    books.clock.wait(91 * 86400), delete_old()
    assert (Session.objects.count(), BillingInterval.objects.count()) == (0, 0)
    staff.create("prices", meter=SESSION, unit_price=5)
    staff.patch(organization, json={"name": "Other"}), staff.patch("projects/=1+1", json={"name": "other"})
    settings.SELLER = "Someone else"
    assert papers() == before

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


def test_credit_is_used_up_by_invoices_and_comes_back_from_a_void_one(invoice, books, staff, api):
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

    books.run_for(books.session(), 300)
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
