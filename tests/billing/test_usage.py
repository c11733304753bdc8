from datetime import timedelta
from decimal import Decimal

import msgspec
import pytest

from billing import example_prices, rating
from billing.models import BillingInterval, Price, Usage
from environments.kinds.challenges import deadlines
from environments.kinds.challenges.models import Instance
from environments.kinds.sandboxes.models import Reason, Session
from environments.kinds.workspaces.models import Environment
from environments.meter.meter import Meter
from environments.meter.wal import WriteAheadLog
from environments.meter.wire import Receipt
from environments.nodes.models import Node
from environments.runtime.workloads import RuntimeUnavailable
from environments.volumes.models import Volume
from tests.billing.conftest import APRIL, BY, POD, SESSION, START
from tests.support import cost
from tests.support.api import expect, status_and_code
from tests.support.runtimes import row_of
from tests.support.waiting import run_concurrently


def at(seconds):
    return START + timedelta(seconds=seconds)


def test_only_time_that_is_both_billable_and_reported_is_charged(billing, clock, api):
    session = api.session()
    clock.wait(5)
    row_of(session).transition_to(Session.mark_running, pod=POD, guest=None, **BY)
    clock.wait(20)
    assert (session.usage(), session["cost"]) == ({}, "0.00")

    billing.report((session, at(0), at(15)))
    assert (session.usage(), session["cost"]) == ({SESSION: 10}, "0.10")

    billing.report((session, at(0), at(9999)))  # Nothing is charged ahead of Kimo's own clock.
    assert session.usage() == {SESSION: 20}

    billing.end(session), clock.wait(30), billing.report((session, at(0), at(55)))
    assert [each["cost"] for each in api.all("sessions")] == ["0.20"]


def test_a_pause_costs_storage_and_a_resume_counts_once_the_pod_has_its_cpu(billing, clock):
    session = billing.session()
    clock.wait(10), billing.transition(session, Session.pause)
    clock.wait(600), billing.transition(session, Session.resume, is_applied=False)
    clock.wait(7), (row := row_of(session)).update_if_current(thawed_pause_serial=row.pause_serial)
    billing.run_for(session, 3)

    gib_months = (512 + 256) / 1024 * 600 / (31 * 86400)
    assert session.usage() == {SESSION: 13, "paused_gib_month": pytest.approx(gib_months)}


def test_a_pause_costs_the_running_price_until_the_pod_is_known_to_have_no_cpu(billing, clock):
    session = billing.session()
    clock.wait(10), billing.transition(session, Session.pause, is_applied=False)
    assert billing.run_for(session, 20).usage() == {SESSION: 30}
    assert session["state_detail"].endswith("so it is charged at the running price")

    row_of(session).update_if_current(freeze_problem="")
    gib_months = (512 + 256) / 1024 * 600 / (31 * 86400)
    assert billing.run_for(session, 600).usage() == {
        SESSION: 30,
        "paused_gib_month": pytest.approx(gib_months),
    }
    assert session["state_detail"] == "By hand"


def test_a_pause_that_never_holds_is_charged_no_longer_than_a_pause_may_last(billing):
    billing.transition(session := billing.session(), Session.pause, is_applied=False)

    assert billing.run_for(session, 5000).usage() == {SESSION: 3600}


def test_a_pause_before_the_last_resume_has_its_cpu_costs_no_compute(billing):
    billing.transition(session := billing.session(), Session.pause)
    for transition in (Session.resume, Session.pause):
        billing.transition(session, transition, is_applied=False)

    assert list(billing.run_for(session, 60).usage()) == ["paused_gib_month"]


def test_a_stale_copy_of_the_row_does_not_end_the_billing_interval(billing, clock):
    session = billing.session()
    billing.transition(session, Session.pause), billing.transition(session, Session.resume, is_applied=False)
    old, fresh = row_of(session), row_of(session)
    fresh.update_if_current(thawed_pause_serial=fresh.pause_serial)

    old.transition_to(Session.snapshot, snapshot_id="snp-1", **BY)

    assert billing.run_for(session, 5).usage() == {SESSION: 5}


def test_an_expiry_counts_at_its_instant_however_late_kimo_acts(billing):
    session = billing.session(max_lifetime_s=30)

    assert billing.run_for(session, 100).usage() == {SESSION: 30}


def test_a_meter_that_cannot_list_pods_says_why_on_its_node(billing, staff, tmp_path):
    Node(name="node-1", uid="1", cpu=1, memory_mib=512).save_new(**BY)
    meter = Meter("node-1", WriteAheadLog(tmp_path / "log"), "boot")

    def send(report):
        return Receipt(**expect(billing.meter.post("meter", json=msgspec.to_builtins(report)), 200))

    def refuse():
        raise RuntimeUnavailable("The kubelet answered 403:\0\n" + "é" + "x" * 5000)

    with pytest.raises(RuntimeUnavailable):
        meter.poll(refuse)
    assert meter.has_unreported_problem
    meter.deliver(send)
    node = staff.read("nodes/node-1")
    assert (node["meter_problem"][:29], node["meter_heard_at"]) == ("The kubelet answered 403: xxx", None)
    assert not meter.has_unreported_problem

    meter.poll(set), meter.deliver(send)
    node = staff.read("nodes/node-1")
    assert (node["meter_problem"], bool(node["meter_heard_at"])) == ("", True)


def test_a_silent_meter_is_flagged_and_its_late_report_is_charged(billing, clock, staff):
    node = Node(name="node-1", uid="1", cpu=1, memory_mib=512).save_new(**BY)
    node.transition_to(Node.mark_ready, **BY)
    session = billing.run_for(billing.session(), 5)

    clock.wait(59), billing.settle()
    assert not staff.read("nodes/node-1")["meter_is_silent"]
    clock.wait(541), billing.settle(), billing.settle(), billing.end(session, Reason.HOST_FAILURE)
    assert (session.usage(), staff.read("nodes/node-1")["meter_is_silent"]) == ({SESSION: 5}, True)

    for _ in range(2):
        billing.report((session, at(0), at(65))), billing.settle()
    assert session.usage() == {SESSION: 65}
    assert [each["type"] for each in staff.all("events", subject=node.pk)][:3] == [
        *("node.meter_heard", "node.meter_silent", "node.ready")
    ]


def test_batches_that_come_three_times_and_out_of_order_count_once(billing, clock):
    session = billing.session()
    clock.wait(100)
    batches = [(session, at(a), at(b)) for a, b in [(60, 90), (0, 20), (20, 45), (40, 60)]]

    for batch in batches:
        results = run_concurrently(*[lambda batch=batch: billing.report(batch)] * 3)
        assert not [each for each in results if isinstance(each, Exception)]
    billing.report(*batches, *batches)

    assert (session.usage(), Usage.objects.count()) == ({SESSION: 90}, 1)
    assert billing.api.read("balance")["spend"] == "0.90"


def test_a_report_that_races_the_final_transition_is_trimmed(billing, clock):
    session = billing.run_for(billing.session(), 10)
    clock.set(at(8)), billing.end(session), clock.set(at(11))  # The end is timed before its commit.

    billing.settle()

    assert (session.usage(), billing.api.read("balance")["spend"]) == ({SESSION: 8}, "0.08")
    assert not BillingInterval.objects.exclude(due_at=None).exists()


def test_rows_grow_with_changes_and_not_with_time(billing, clock):
    session = billing.session()
    for _ in range(20):
        billing.run_for(session, 20_000)
    assert (BillingInterval.objects.count(), Usage.objects.count()) == (1, 1)

    billing.transition(session, Session.pause), billing.run_for(session, 5)
    assert (BillingInterval.objects.count(), Usage.objects.count()) == (2, 2)


def test_an_environment_is_charged_while_active_and_only_for_its_own_generation(billing, clock, api):
    environment = api.environment({"tier": 2})
    for transition, arguments in [
        ("activate", {"pod": POD}),
        ("restart", {}),
        ("activate", {"pod": POD}),
        ("suspend", {}),
    ]:
        clock.wait(10), row_of(environment).transition_to(getattr(Environment, transition), **arguments, **BY)
    clock.wait(10)

    billing.report((environment, at(0), at(50), 1))
    assert environment.usage() == {"tier2.environment_s": 10}
    billing.report((environment, at(0), at(50), 2))
    assert (environment.usage(), environment["cost"]) == ({"tier2.environment_s": 20}, "0.20")


def test_an_instance_is_charged_until_its_extended_end_but_not_for_a_restart(billing, clock, api):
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

    billing.report((instance, at(0), at(11), 1), (instance, at(12), at(515), 2))

    assert (instance.usage(), instance["cost"]) == ({"tier1.instance_s": 195}, "1.95")


def test_a_closing_time_in_the_past_gives_no_time_back(billing, clock, api):
    instance = api.instance()
    row_of(instance).transition_to(Instance.run, pod=POD, **BY)
    clock.wait(100), api.patch("projects/default", json={"closes_at": at(1).isoformat()})
    deadlines.catch_up(row_of(instance), "test"), clock.wait(5)

    billing.report((instance, at(0), at(105))), billing.settle()

    assert (instance["phase"], instance.usage()) == ("Expired", {"tier1.instance_s": 100})


def test_a_volume_costs_its_size_for_each_calendar_month_and_needs_no_meter(billing, clock, api):
    volume = api.volume(size_gib=7)
    clock.set(APRIL), row_of(volume).transition_to(Volume.finish, **BY)
    (
        clock.wait(86400),
        row_of(volume).transition_to(Volume.attach, session_id="ses-1", helper_user=1000, **BY),
        billing.settle(),
    )
    row_of(volume).transition_to(Volume.detach, **BY)
    clock.set(APRIL.replace(month=6)), volume.delete(), clock.wait(86400), billing.settle()

    assert (volume.usage(), volume["cost"], Usage.objects.count()) == ({"volume_gib_month": 14}, "14.00", 2)


def test_a_new_price_leaves_the_past_as_it_was(billing, clock, staff):
    session = billing.session()
    staff.create("prices", meter=" TIER1.Session_S", unit_price=0.5, starts_at=at(10).isoformat())
    coming = staff.create("prices", meter=SESSION, unit_price="1,000.0", starts_at=at(15).isoformat())
    assert (coming["unit_price"], staff.delete(f"prices/{coming['id']}").status_code) == ("1000.00", 200)
    clock.wait(20), staff.create("prices", meter=SESSION, unit_price="1e-12")

    billing.run_for(session, 10)  # All of it is reported late.

    assert session["cost"] == "5.10000000001"
    started = staff.all("prices", meter=SESSION)[0]
    assert status_and_code(staff.delete(f"prices/{started['id']}")) == (409, "invalid_state_transition")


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


def test_example_prices_are_added_only_for_meters_without_a_price(organization):
    Price.objects.exclude(meter=SESSION).delete()

    example_prices.add_example_prices(), example_prices.add_example_prices()

    found = dict(Price.objects.values_list("meter", "unit_price"))
    assert (len(found), Price.objects.count(), found[SESSION]) == (15, 15, Decimal("0.01"))
    assert found["tier2.instance_s"] == Decimal("0.00002")


def test_usage_is_grouped_and_cut_to_the_times_asked_for(billing, clock, api, other_org_api, staff):
    lab = api.create("projects", name="lab")
    first, second = billing.session(), billing.session(project="lab", tier=2)
    (
        billing.run_for(first, 86400),
        billing.run_for(second, 0),
        billing.run_for(billing.session(other_org_api), 1),
    )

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
    theirs = other_org_api.read("me")["organization"]
    assert sums(staff, organization=theirs, project="default") == [(SESSION, "1", "0.01")]
    assert sums(other_org_api, subject=first.id) == []
    assert sums(api.with_new_key(project="lab")) == [("tier2.session_s", "86400", "864.00")]
    for bad in (
        {"group_by": "colour"},
        {"from": "soon"},
        {"from": "2031-04-01", "to": "2031-03-01"},
        {"subjet": "x"},
    ):
        assert status_and_code(api.get("usage", params=bad)) == (400, "invalid_request")


def test_the_meter_route_accepts_only_the_meter_token_which_opens_no_other_route(billing, staff):
    report = {"format": 1, "node": "node-1", "can_see": True, "sightings": []}

    assert status_and_code(staff.post("meter", json=report)) == (401, "unauthenticated")
    assert {billing.meter.get(path).status_code for path in ("me", "usage", "sessions", "invoices")} == {401}
    usage_report = {"subject": "ses-1", "generation": 1, "since": 0, "until": 1}
    for bad in (
        {"format": 2},
        {"sightings": [usage_report | {"until": 1e300}]},
        {"sightings": [usage_report] * 1001},
    ):
        assert status_and_code(billing.meter.post("meter", json=report | bad)) == (400, "invalid_request")
    assert billing.meter.post("meter", json=report | {"sightings": [usage_report]}).status_code == 200


def test_past_usage_adds_no_queries_or_rows_to_reporting_and_settlement(billing, clock):
    old = billing.run_for(billing.session(), 1)
    billing.end(old), billing.settle()
    session = billing.run_for(billing.session(), 1)

    def work():
        clock.wait(1)
        rating.charge_reported_usage(
            "node-1", [rating.ReportedUsage(session.id, 1, session.since, clock.now)]
        )
        billing.settle(), billing.api.all("sessions")

    before = cost.measure_cost(work)
    for model in (BillingInterval, Usage):
        cost.insert_copies(model.objects.get(subject=old.id), id="-n", subject="'ses-' || n")

    queries, rows = cost.measure_cost(work)
    assert (queries, rows <= before[1]) == (before[0], True), rows
