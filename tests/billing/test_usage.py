from datetime import timedelta
from decimal import Decimal

import pytest

from billing import example_prices, rating
from billing.models import BillingInterval, Price, Usage
from environments.kinds.challenges import deadlines as instance_clock
from environments.kinds.challenges.models import Instance
from environments.kinds.sandboxes.models import Reason, Session
from environments.kinds.workspaces.models import Environment
from environments.nodes.models import Node
from environments.volumes.models import Volume
from tests.billing.conftest import APRIL, BY, POD, SESSION, START
from tests.support import cost
from tests.support.api import refusal
from tests.support.runtimes import row_of
from tests.support.waiting import at_once


def at(seconds):
    return START + timedelta(seconds=seconds)


def test_only_what_is_both_billed_and_seen_is_charged(books, clock, api):
    session = api.session()
    clock.wait(5)
    row_of(session).transition_to(Session.mark_running, pod=POD, guest=None, **BY)
    clock.wait(20)
    assert (session.usage(), session["cost"]) == ({}, "0.00")

    books.report((session, at(0), at(15)))
    assert (session.usage(), session["cost"]) == ({SESSION: 10}, "0.10")

    books.report((session, at(0), at(9999)))  # Nothing is charged ahead of Kimo's own clock.
    assert session.usage() == {SESSION: 20}

    books.end(session), clock.wait(30), books.report((session, at(0), at(55)))
    assert [each["cost"] for each in api.all("sessions")] == ["0.20"]


def test_a_pause_costs_storage_and_a_resume_counts_once_the_pod_has_its_cpu(books, clock):
    session = books.session()
    clock.wait(10), books.pause_serial(session, Session.pause)
    clock.wait(600), books.pause_serial(session, Session.resume, followed=False)
    clock.wait(7), (row := row_of(session)).update_if_current(thawed_pause_serial=row.pause_serial)
    books.run_for(session, 3)

    gib_months = (512 + 256) / 1024 * 600 / (31 * 86400)
    assert session.usage() == {SESSION: 13, "paused_gib_month": pytest.approx(gib_months)}


def test_an_old_copy_of_the_row_does_not_end_the_charge(books, clock):
    session = books.session()
    books.pause_serial(session, Session.pause), books.pause_serial(session, Session.resume, followed=False)
    old, fresh = row_of(session), row_of(session)
    fresh.update_if_current(thawed_pause_serial=fresh.pause_serial)

    old.transition_to(Session.snapshot, snapshot_id="snp-1", **BY)

    assert books.run_for(session, 5).usage() == {SESSION: 5}


def test_an_expiry_counts_at_its_instant_however_late_kimo_acts(books):
    session = books.session(max_lifetime_s=30)

    assert books.run_for(session, 100).usage() == {SESSION: 30}


def test_a_node_is_silent_for_ten_minutes_and_its_session_died_after_one(books, clock, staff):
    node = Node(name="node-1", uid="1", cpu=1, memory_mib=512).save_new(**BY)
    node.transition_to(Node.mark_ready, **BY)
    session = books.run_for(books.session(), 5)

    clock.wait(59), books.keep()
    assert not staff.read("nodes/node-1")["meter_is_silent"]
    clock.wait(541), books.keep(), books.keep(), books.end(session, Reason.HOST_FAILURE)
    assert (session.usage(), staff.read("nodes/node-1")["meter_is_silent"]) == ({SESSION: 5}, True)

    for _ in range(2):
        books.report((session, at(0), at(65))), books.keep()
    assert session.usage() == {SESSION: 65}
    assert [each["type"] for each in staff.all("events", subject=node.pk)][:3] == [
        *("node.meter_heard", "node.meter_silent", "node.ready")
    ]


def test_batches_that_come_three_times_and_out_of_order_count_once(books, clock):
    session = books.session()
    clock.wait(100)
    batches = [(session, at(a), at(b)) for a, b in [(60, 90), (0, 20), (20, 45), (40, 60)]]

    for batch in batches:
        results = at_once(*[lambda batch=batch: books.report(batch)] * 3)
        assert not [each for each in results if isinstance(each, Exception)]
    books.report(*batches, *batches)

    assert (session.usage(), Usage.objects.count()) == ({SESSION: 90}, 1)
    assert books.api.read("balance")["spend"] == "0.90"


def test_a_report_that_races_the_arrow_is_cut_back(books, clock):
    session = books.run_for(books.session(), 10)
    clock.set(at(8)), books.end(session), clock.set(at(11))  # Its time was taken before it was committed.

    books.keep()

    assert (session.usage(), books.api.read("balance")["spend"]) == ({SESSION: 8}, "0.08")
    assert not BillingInterval.objects.exclude(due_at=None).exists()


def test_rows_grow_with_changes_and_not_with_time(books, clock):
    session = books.session()
    for _ in range(20):
        books.run_for(session, 20_000)
    assert (BillingInterval.objects.count(), Usage.objects.count()) == (1, 1)

    books.pause_serial(session, Session.pause), books.run_for(session, 5)
    assert (BillingInterval.objects.count(), Usage.objects.count()) == (2, 2)


def test_an_environment_is_charged_while_active_and_only_for_its_own_generation(books, clock, api):
    environment = api.environment({"tier": 2})
    for transition, facts in [
        ("activate", {"pod": POD}),
        ("restart", {}),
        ("activate", {"pod": POD}),
        ("suspend", {}),
    ]:
        clock.wait(10), row_of(environment).transition_to(getattr(Environment, transition), **facts, **BY)
    clock.wait(10)

    books.report((environment, at(0), at(50), 1))
    assert environment.usage() == {"tier2.environment_s": 10}
    books.report((environment, at(0), at(50), 2))
    assert (environment.usage(), environment["cost"]) == ({"tier2.environment_s": 20}, "0.20")


def test_an_instance_is_charged_until_its_extended_end_but_not_for_a_restart(books, clock, api):
    instance = api.instance(ttl_override=100)
    row_of(instance).transition_to(Instance.run, pod=POD, **BY)
    clock.wait(10), instance.extend(200), instance.do("restart")
    (
        clock.wait(5),
        (row := row_of(instance)).update_if_changed(
            **{k: v for k, v in row.route_columns(POD).items() if k != "due_at"}
        ),
    )
    clock.wait(500)

    books.report((instance, at(0), at(11), 1), (instance, at(12), at(515), 2))

    assert (instance.usage(), instance["cost"]) == ({"tier1.instance_s": 195}, "1.95")


def test_a_closing_time_in_the_past_gives_no_time_back(books, clock, api):
    instance = api.instance()
    row_of(instance).transition_to(Instance.run, pod=POD, **BY)
    clock.wait(100), api.patch("projects/default", json={"closes_at": at(1).isoformat()})
    instance_clock.catch_up(row_of(instance), "test"), clock.wait(5)

    books.report((instance, at(0), at(105))), books.keep()

    assert (instance["phase"], instance.usage()) == ("Expired", {"tier1.instance_s": 100})


def test_a_volume_costs_its_size_for_each_calendar_month_and_needs_no_meter(books, clock, api):
    volume = api.volume(size_gib=7)
    clock.set(APRIL), row_of(volume).transition_to(Volume.finish, **BY)
    clock.wait(86400), row_of(volume).transition_to(Volume.attach, session_id="ses-1", **BY), books.keep()
    row_of(volume).transition_to(Volume.detach, **BY)
    clock.set(APRIL.replace(month=6)), volume.delete(), clock.wait(86400), books.keep()

    assert (volume.usage(), volume["cost"], Usage.objects.count()) == ({"volume_gib_month": 14}, "14.00", 2)


def test_a_new_price_leaves_the_past_as_it_was(books, clock, staff):
    session = books.session()
    staff.create("prices", meter=" TIER1.Session_S", unit_price=0.5, starts_at=at(10).isoformat())
    coming = staff.create("prices", meter=SESSION, unit_price="1,000.0", starts_at=at(15).isoformat())
    assert (coming["unit_price"], staff.delete(f"prices/{coming['id']}").status_code) == ("1000.00", 200)
    clock.wait(20), staff.create("prices", meter=SESSION, unit_price="1e-12")

    books.run_for(session, 10)  # All of it is reported late.

    assert session["cost"] == "5.10000000001"
    started = staff.all("prices", meter=SESSION)[0]
    assert refusal(staff.delete(f"prices/{started['id']}")) == (409, "invalid_state_transition")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"starts_at": "2031-03-01"}, "cannot change the past"),
        ({"unit_price": "-1"}, "greater than or equal to 0"),
        ({"unit_price": "NaN"}, "valid number"),
        ({"unit_price": "1e99"}, "digits"),
        ({"unit_price": "1,500"}, "two things"),
        ({"meter": "tier9.session_s"}, "Choose one of"),
    ],
)
def test_a_bad_price_is_refused(staff, body, cause):
    answer = staff.post("prices", json={"meter": SESSION, "unit_price": "1"} | body)

    assert (answer.status_code, cause in answer.text) == (400, True), answer.text


def test_every_meter_has_an_example_price_until_someone_sets_one(organization):
    Price.objects.exclude(meter=SESSION).delete()

    example_prices.add_example_prices(), example_prices.add_example_prices()

    found = dict(Price.objects.values_list("meter", "unit_price"))
    assert (len(found), Price.objects.count(), found[SESSION]) == (15, 15, Decimal("0.01"))
    assert found["tier2.instance_s"] == Decimal("0.00002")


def test_usage_is_grouped_and_cut_to_the_times_asked_for(books, clock, api, stranger, staff):
    lab = api.create("projects", name="lab")
    first, second = books.session(), books.session(project="lab", tier=2)
    books.run_for(first, 86400), books.run_for(second, 0), books.run_for(books.session(stranger), 1)

    def sums(client=api, **query):
        return [tuple(each.values()) for each in client.all("usage", **query)]

    assert sums() == [(SESSION, "86400", "864.00"), ("tier2.session_s", "86400", "864.00")]
    assert sums(group_by="Day, meter", project="lab") == [
        (day, "tier2.session_s", "43200", "432.00") for day in ("2031-03-10", "2031-03-11")
    ]
    assert (lab["id"], None, "864.00") in sums(group_by="project")
    assert sums(subject=first.id, **{"from": "2031-03-10T23:59:50Z", "to": "2031-03-11"}) == [
        (SESSION, "10", "0.10")
    ]
    theirs = stranger.read("me")["organization"]
    assert sums(staff, organization=theirs, project="default") == [(SESSION, "1", "0.01")]
    assert sums(stranger, subject=first.id) == []
    assert sums(api.with_new_key(project="lab")) == [("tier2.session_s", "86400", "864.00")]
    for bad in (
        {"group_by": "colour"},
        {"from": "soon"},
        {"from": "2031-04-01", "to": "2031-03-01"},
        {"subjet": "x"},
    ):
        assert refusal(api.get("usage", params=bad)) == (400, "invalid_request")


def test_the_meters_token_opens_one_route_and_no_key_opens_that(books, staff):
    report = {"format": 1, "node": "node-1", "can_see": True, "sightings": []}

    assert refusal(staff.post("meter", json=report)) == (401, "unauthenticated")
    assert {books.meter.get(path).status_code for path in ("me", "usage", "sessions", "invoices")} == {401}
    sighting = {"subject": "ses-1", "generation": 1, "since": 0, "until": 1}
    for bad in (
        {"format": 2},
        {"sightings": [sighting | {"until": 1e300}]},
        {"sightings": [sighting] * 1001},
    ):
        assert refusal(books.meter.post("meter", json=report | bad)) == (400, "invalid_request")
    assert books.meter.post("meter", json=report | {"sightings": [sighting]}).status_code == 200


def test_past_usage_costs_a_report_and_a_round_of_the_books_nothing(books, clock):
    old = books.run_for(books.session(), 1)
    books.end(old), books.keep()
    session = books.run_for(books.session(), 1)

    def work():
        clock.wait(1)
        rating.charge_reported_usage(
            "node-1", [rating.ReportedUsage(session.id, 1, session.since, clock.now)]
        )
        books.keep(), books.api.all("sessions")

    before = cost.cost(work)
    for model in (BillingInterval, Usage):
        cost.multiply(model.objects.get(subject=old.id), id="-n", subject="'ses-' || n")

    queries, rows = cost.cost(work)
    assert (queries, rows <= before[1]) == (before[0], True), rows
