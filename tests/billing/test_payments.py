"""Card payments, tested through Stripe's own SDK against a local server."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.db import IntegrityError

from billing.models import CreditNote
from billing.ops import after_restore
from billing.payments import collector
from billing.payments.models import Charge
from environments.runtime import current
from environments.runtime.workloads import Isolation
from environments.volumes.models import Volume
from kimo.console.links import detail_url
from kimo.core.db.connections import connection_scope
from kimo.core.models import Email
from kimo.ops.restore import Restore
from tests.billing.conftest import BY
from tests.support import backups
from tests.support.api import Invoice, expect, status_and_code
from tests.support.console import logged_in_client, post_action
from tests.support.runtimes import row_of, run_queued
from tests.support.stripe import DECLINED_CARD, NEEDS_APPROVAL_CARD, SLOW_CARD, VALID_CARD, Stripe
from tests.support.waiting import run_concurrently

ONE_PAYMENT = [(1200, "usd")]


@pytest.fixture
def stripe(settings):
    with Stripe() as server:
        settings.STRIPE, settings.CHARGE_DELAY_S = server.settings, 0
        yield server


@pytest.fixture
def save_card(stripe, api, clock):
    def save(last4, *, deliver=True):
        clock.wait(1)
        event = stripe.enter_card(expect(api.post("/card:save"), 200)["url"], last4)
        if deliver:
            expect(stripe.deliver(api, event), 200)
        return event

    return save


@pytest.fixture
def invoice(billing, staff):
    billing.end(billing.run_for(billing.session(), 1200))
    return Invoice.draft(staff)


@pytest.fixture
def retry(billing, clock):
    return lambda seconds=3600: (clock.wait(seconds), billing.settle(), run_queued("courier"))


def test_without_stripe_keys_staff_record_payments(invoice, api):
    invoice.do("finalize")

    for path, body in [("/card:save", {}), ("charges", {"invoice": invoice.id}), ("stripe/webhook", {})]:
        assert status_and_code(api.post(path, json=body)) == (409, "payments_not_set_up")
    assert (api.read("card")["card"], invoice.do("pay")["state"]) == (None, "paid")


def test_a_saved_card_is_charged_once_whatever_stripe_says_afterwards(
    invoice, save_card, stripe, api, other_org_api
):
    save_card(VALID_CARD)
    assert api.read("card")["card"] == {
        "brand": "visa",
        "last4": VALID_CARD,
        "exp_month": 12,
        "exp_year": 2040,
    }

    invoice.do("finalize"), run_queued("courier")
    for event in [*reversed(stripe.events), *stripe.events]:
        expect(stripe.deliver(api, event), 200), run_queued("courier")

    assert (invoice.states(), stripe.collected) == (["draft", "finalized", "paid"], ONE_PAYMENT)
    assert [(each["state"], each["amount"]) for each in api.all("charges")] == [("succeeded", "12.00")]
    assert (other_org_api.all("charges"), other_org_api.read("card")["card"]) == ([], None)
    assert api.post("charges", json={"invoice": invoice.id}).status_code == 409
    assert other_org_api.post("charges", json={"invoice": invoice.id}).status_code == 404


@pytest.mark.parametrize("card", [DECLINED_CARD, NEEDS_APPROVAL_CARD])
def test_a_decline_makes_the_invoice_past_due_and_the_next_card_pays(invoice, save_card, stripe, api, card):
    save_card(card), invoice.do("finalize"), run_queued("courier")
    assert (invoice["state"], "declined" in invoice["reason"]) == ("past_due", True)
    failure = stripe.events[-1]
    api.create("charges", invoice=invoice.id), run_queued("courier")

    (
        save_card(VALID_CARD),
        run_queued("courier"),
        expect(stripe.deliver(api, failure), 200),
        run_queued("courier"),
    )

    assert (invoice.states()[-2:], stripe.collected) == (["past_due", "paid"], ONE_PAYMENT)
    assert sorted(each["state"] for each in api.all("charges")) == ["failed", "failed", "succeeded"]


def test_the_latest_card_wins_in_any_event_order_and_a_removed_card_stays_removed(save_card, stripe, api):
    first, second = save_card(DECLINED_CARD, deliver=False), save_card(VALID_CARD)
    expect(stripe.deliver(api, first), 200)
    assert api.read("card")["card"]["last4"] == VALID_CARD

    assert expect(api.delete("card"), 200)["card"] is None
    detached = stripe.events[-1]
    expect(stripe.deliver(api, second), 200)
    assert (api.read("card")["card"], api.delete("card").status_code) == (None, 404)
    save_card(SLOW_CARD), expect(stripe.deliver(api, detached), 200)
    assert api.read("card")["card"]["last4"] == SLOW_CARD


def test_an_event_must_be_signed_and_fresh(save_card, stripe, api):
    event = save_card(VALID_CARD, deliver=False)

    for answer in (
        stripe.deliver(api, event, secret="whsec_other"),
        stripe.deliver(api, event, age_s=301),
        api.post("stripe/webhook", json=event),
        api.post("stripe/webhook", content=b"\xff", headers={"Stripe-Signature": "t=x,v1"}),
    ):
        assert status_and_code(answer) == (400, "invalid_request")
    assert api.read("card")["card"] is None


@pytest.mark.parametrize("call", ["payment_intents", "confirm"])
@pytest.mark.parametrize("fault", ["error", "late error", "hang up"])
def test_a_fault_at_any_call_takes_the_money_once(invoice, save_card, stripe, retry, call, fault):
    stripe.faults[call] = fault
    save_card(VALID_CARD), invoice.do("finalize"), run_queued("courier")
    assert (invoice["state"], stripe.faults) == ("finalized", {})

    retry()

    assert (invoice["state"], stripe.collected) == ("paid", ONE_PAYMENT)
    is_one_left_unused = (call, fault) == ("payment_intents", "late error")
    assert (
        sum(each["object"] == "payment_intent" for each in stripe.objects.values()) == 1 + is_one_left_unused
    )


def test_a_response_lost_until_the_idempotency_key_expires_charges_once(invoice, save_card, stripe, retry):
    stripe.faults["confirm"] = "hang up"
    save_card(VALID_CARD), invoice.do("finalize"), run_queued("courier")

    stripe.replies.clear(), retry(2 * 86400)

    assert (invoice["state"], stripe.collected) == ("paid", ONE_PAYMENT)


def test_concurrent_couriers_charge_the_card_once(invoice, save_card, stripe):
    save_card(VALID_CARD), invoice.do("finalize")

    assert (
        run_concurrently(
            *(connection_scope()(lambda: collector.collect_charge(Charge.objects.get())) for _ in range(4))
        )
        == [None] * 4
    )
    assert (invoice.states()[-1], stripe.collected) == ("paid", ONE_PAYMENT)


def test_staff_cannot_pay_or_void_an_invoice_while_a_charge_is_pending(invoice, save_card, stripe, api):
    save_card(SLOW_CARD), invoice.do("finalize"), run_queued("courier")
    for verb in ("pay", "void"):
        assert "being charged" in invoice.do(verb, 409, reason="Now")["error"]["message"]

    stripe.deliver(api, stripe.settle(Charge.objects.get().payment_intent)), run_queued("courier")

    assert invoice.states() == ["draft", "finalized", "paid"]


def test_a_void_before_stripe_is_called_cancels_the_charge(invoice, save_card, stripe):
    save_card(VALID_CARD), invoice.do("finalize")
    stale = Charge.objects.get()

    invoice.do("void", reason="A mistake"), collector.collect_charge(stale), run_queued("courier")

    assert (Charge.objects.get().state, stripe.collected) == ("failed", [])


@pytest.mark.parametrize("has_intent", [False, True])
def test_a_card_that_is_removed_in_the_middle_fails_the_charge(
    invoice, save_card, stripe, api, retry, has_intent
):
    stripe.faults["confirm" if has_intent else "payment_intents"] = "error"
    save_card(VALID_CARD), invoice.do("finalize"), run_queued("courier"), api.delete("card"), retry()

    intents = [each["status"] for each in stripe.objects.values() if each["object"] == "payment_intent"]
    assert (invoice["state"], "detached" in invoice["reason"], intents) == (
        "past_due",
        True,
        ["canceled"] * has_intent,
    )


def test_a_card_saved_during_a_charge_is_tried_when_the_charge_fails(invoice, save_card, stripe):
    save_card(DECLINED_CARD), invoice.do("finalize"), save_card(VALID_CARD), run_queued("courier")

    assert (invoice.states(), stripe.collected) == (["draft", "finalized", "paid"], ONE_PAYMENT)


@pytest.mark.parametrize("cause", ["no keys", "another account"])
def test_a_charge_whose_outcome_is_unknown_blocks_another_until_staff_abandon_it(
    invoice, save_card, stripe, settings, api, staff, retry, cause
):
    stripe.faults["confirm"] = "hang up"
    save_card(VALID_CARD), invoice.do("finalize"), run_queued("courier")
    if cause == "no keys":
        settings.STRIPE = None
    else:
        stripe.objects.clear()
    retry()
    settings.STRIPE = stripe.settings

    assert api.post("charges", json={"invoice": invoice.id}).status_code == 409
    path = f"charges/{Charge.objects.get().pk}:abandon"
    assert [each.post(path, json={"reason": "It shows as paid"}).status_code for each in (api, staff)] == [
        403,
        200,
    ]
    assert (invoice.do("pay")["state"], stripe.collected) == ("paid", ONE_PAYMENT)


def test_a_customer_that_stripe_no_longer_has_is_made_again(save_card, stripe, api):
    save_card(DECLINED_CARD), stripe.objects.clear()

    save_card(VALID_CARD)

    assert api.read("card")["card"]["last4"] == VALID_CARD


def test_too_small_an_amount_is_never_past_due(billing, staff, save_card, retry):
    save_card(VALID_CARD), billing.run_for(billing.session(), 20)
    (invoice := Invoice.draft(staff)).do("finalize"), run_queued("courier"), retry(15 * 86400)

    assert (invoice["state"], "at least" in staff.all("charges")[0]["reason"]) == ("finalized", True)


def test_a_wrong_key_is_named_and_not_quoted(invoice, save_card, stripe, settings, api, retry):
    save_card(VALID_CARD)
    settings.STRIPE = stripe.settings | {"key": "sk_test_wrong"}
    invoice.do("finalize"), run_queued("courier")

    for text in (api.post("/card:save").text, api.all("charges")[0]["reason"]):
        assert ("KIMO_STRIPE_KEY" in text, "sk_test" in text) == (True, False)
    settings.STRIPE = stripe.settings
    retry()
    assert invoice["state"] == "paid"


@pytest.mark.parametrize("card", [VALID_CARD, DECLINED_CARD])
def test_a_restored_database_learns_of_charges_and_makes_none_again(
    invoice, save_card, stripe, billing, staff, retry, tmp_path, monkeypatch, card
):
    """In the backup, one invoice is a draft, and the other has a charge not yet sent to Stripe."""
    monkeypatch.setattr("environments.workloads.survey._run_and_read_output", lambda job: "end\n")
    nothing = SimpleNamespace(list=list, list_workspaces=list)
    empty = SimpleNamespace(list=list, volumes=nothing, isolation=Isolation)
    monkeypatch.setattr(current, "workloads", lambda: empty)
    staff.create("members", email="owner@example.com", role="owner")
    save_card(card), invoice.do("finalize")
    volume = staff.volume(size_gib=10)
    row_of(volume).transition_to(Volume.finish, **BY)
    session = billing.run_for(billing.session(), 600)
    second = Invoice.draft(staff)
    backups.dump(tmp_path)

    billing.run_for(session, 300), second.do("finalize"), retry(0)
    taken, states, intents = [*stripe.collected], [invoice["state"], second["state"]], set(stripe.objects)
    assert (len(taken), states) == ((2, ["paid"] * 2) if card == VALID_CARD else (0, ["past_due"] * 2))

    backups.roll_back(tmp_path), stripe.replies.clear(), billing.clock.wait(2 * 86400)
    assert backups.run_restored_command().count("takes the outcome of pi_") == 2
    assert "takes the outcome" not in backups.run_restored_command()
    assert not Email.objects.filter(subject__contains="000003").exists()
    billing.report((session, session.since, session.since + timedelta(seconds=900))), retry(0)

    assert (stripe.collected, [invoice["state"], second["state"]], set(stripe.objects)) == (
        taken,
        states,
        intents,
    )
    assert (second["number"], Invoice.draft(staff)["total"]) == (3, "0.00")


def test_a_card_is_charged_only_once_staff_have_had_time_to_void(
    invoice, save_card, stripe, settings, retry, api, staff, billing
):
    settings.CHARGE_DELAY_S = 86400
    save_card(VALID_CARD), invoice.do("finalize")
    save_card(VALID_CARD), retry(86000)
    assert "Staff can still void it" in api.post("charges", json={"invoice": invoice.id}).text
    billing.end(billing.run_for(billing.session(), 100))
    (mistake := Invoice.draft(staff)).do("finalize"), mistake.do("void", reason="Wrong")
    assert (invoice["state"], stripe.collected) == ("finalized", [])

    retry(200)
    assert len(list(after_restore(Restore()))) == 1
    retry(200)
    assert stripe.collected == [], "After a restore, staff get the time again"
    retry(86400)
    assert (invoice["state"], mistake["state"], stripe.collected) == ("paid", "void", ONE_PAYMENT)


def test_a_past_due_invoice_is_written_off_by_a_credit_note_and_is_never_paid(
    invoice, save_card, stripe, retry, api, staff
):
    invoice.do("finalize"), invoice.do("write-off", 409, reason="Too soon")
    retry(90 * 86400)
    assert api.post(f"{invoice.path}:write-off", json={"reason": "Mine"}).status_code == 403
    note = invoice.do("write-off", reason="Insolvent")["credit_note"]

    assert (note["number"], note["amount"], note["reason"]) == (invoice["number"], "12.00", "Insolvent")
    save_card(VALID_CARD), retry(), invoice.do("pay", 409), invoice.do("void", 409, reason="No")
    assert (invoice.states()[-2:], stripe.collected) == (["past_due", "written_off"], [])
    assert (api.read("balance")["credits"], api.all("events", type="invoice.paid", subject=invoice.id)) == (
        "0.00",
        [],
    )
    assert api.get(f"{invoice.path}/pdf").status_code == 200
    with pytest.raises(IntegrityError, match="credit note cannot be changed"):
        CreditNote.objects.update(amount=1)


def test_every_page_and_route_gives_one_figure_for_the_months_spend(
    invoice, billing, staff, api, organization
):
    invoice.do("finalize"), invoice.do("void", reason="Wrong")
    billing.end(billing.run_for(billing.session(), 345)), billing.settle()

    assert [each["amount"] for each in api.all("usage", group_by="project")] == ["3.45"]
    assert api.read("balance")["spend"] == api.read("balance", project="default")["spend"] == "3.45"
    console = logged_in_client(organization, "owner")
    for path in (
        "/admin/",
        "/admin/spend/",
        detail_url(organization),
    ):
        page = console.get(path).text
        assert ("3.45 USD" in page, "15.45" in page) == (True, False), path


@pytest.mark.parametrize("outcome", ["saved", "cancelled"])
def test_the_page_after_stripes_leads_back_to_the_console(client, outcome):
    assert '<a href="http://localhost:8080/admin/' in client.get(f"/card/{outcome}").text


def test_an_owner_saves_a_card_and_retries_a_charge_in_the_console(invoice, stripe, api, organization, retry):
    owner = logged_in_client(organization, "owner")
    stripe_page = post_action(owner, organization, "save_card")["HX-Redirect"]
    expect(stripe.deliver(api, stripe.enter_card(stripe_page, DECLINED_CARD)), 200)
    assert f"Visa ending in {DECLINED_CARD}" in owner.get(detail_url(organization)).text
    invoice.do("finalize"), retry(1)
    declined = Charge.objects.get(state="failed")

    assert "/admin/payments/charge/" in post_action(owner, declined, "retry")["HX-Redirect"]
    retry(1)
    post_action(owner, declined.invoice, "charge"), retry(1)
    assert Charge.objects.filter(state="failed").count() == 3
    post_action(owner, organization, "remove_card")
    assert api.read("card")["card"] is None
    assert "no longer applies" in post_action(owner, declined, "retry").text
