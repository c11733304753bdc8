"""End-to-end tests of billing, with real pods and real meters."""

import re
import time
from datetime import UTC, datetime
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from tests.support.api import Invoice, status_and_code
from tests.support.browser import confirm_action, save_screenshot
from tests.support.meters import meter_on_node
from tests.support.needs import only_kubernetes, only_local
from tests.support.waiting import eventually

SESSION = "tier1.session_s"


@pytest.fixture
def tenant(stack):
    organization = stack.api.create("organizations", name="Lab <b>one</b>")
    api = stack.api.with_new_key(organization=organization["id"])
    api.organization = organization["id"]
    return api


@pytest.fixture
def stand_ins(stack, request):
    if stack.namespace:
        request.getfixturevalue("stand_in")


def intervals_in_state(workload, state):
    pairs = pairwise(workload.trace())
    return [(change["at"], next_change["at"]) for change, next_change in pairs if change["to"] == state]


def seconds_between(start, end):
    return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()


def find_commands(stack, *command):
    """Wait for the node to run that command, and return its processes."""
    node = stack.node_process()
    return eventually(
        lambda: [each for each in node.children(recursive=True) if each.cmdline() == [*command]]
    )


def test_a_session_that_runs_pauses_and_resumes_is_charged_what_its_trace_says(
    stack, stand_ins, tenant, tmp_path
):
    with meter_on_node(stack, tmp_path) as log:
        session = tenant.session().becomes("running")
        time.sleep(2), session.do("pause")
        eventually(lambda: session["state_detail"] == "Paused on request")  # Its CPU limit is known to hold.
        frozen_by = datetime.now(UTC).isoformat()
        time.sleep(2)
        asked_at = time.monotonic()
        tenant.post(f"{session.path}:resume?wait=30")
        thaw_s = time.monotonic() - asked_at  # Thawing is not charged, and may be slow on a busy machine.
        time.sleep(2), session.delete(), session.becomes("stopped")
        eventually(lambda: session.id.encode() not in log.read_bytes())

    rows = Invoice.draft(tenant).rows()
    charged = sorted((row["started_at"], row["ended_at"]) for row in rows if row["meter"] == SESSION)
    ((frozen_at, frozen_until),) = [
        (row["started_at"], row["ended_at"]) for row in rows if row["meter"] != SESSION
    ]
    ((paused_at, resumed_at),) = intervals_in_state(session, "paused")
    assert min(seconds_between(paused_at, frozen_at), seconds_between(frozen_at, frozen_by)) >= 0
    assert frozen_until == resumed_at
    (started_at, _), after_resume = intervals_in_state(session, "running")
    rounding_s = 1 if stack.namespace else 0  # Kubernetes rounds the end of a container down.
    for (start, end), (since, until), free_s in zip(
        [(started_at, frozen_at), after_resume], charged, (0, thaw_s + rounding_s), strict=True
    ):
        assert min(seconds_between(start, since), seconds_between(until, end)) >= 0
        assert seconds_between(since, until) >= seconds_between(start, end) - 1 - free_s
    assert float(session["cost"]) == pytest.approx(sum(float(row["amount"]) for row in rows))


def test_the_spend_cap_stops_every_kind_and_raising_it_allows_starts(stack, tenant):
    organization = f"organizations/{tenant.organization}"
    work = session, environment, instance = (
        tenant.session(),
        tenant.environment(public=True),
        tenant.instance(),
    )
    volume = tenant.volume()
    eventually(lambda: all(float(each["cost"]) for each in (*work, volume)))

    tenant.patch(organization, json={"spend_cap": f"{float(tenant.read('balance')['spend']) + 2e-5:.9f}"})

    assert session.becomes("stopped")["state_reason"] == "spend_cap"
    environment.becomes("suspended"), instance.becomes("Failed")
    eventually(lambda: not tenant.all("pods"))
    assert status_and_code(stack.request(environment)) == (402, "spend_cap")
    tenant.patch(organization, json={"spend_cap": 100})
    assert eventually(lambda: stack.request(environment).status_code == 200)
    volume.delete()


def test_a_session_that_dies_while_its_node_is_frozen_is_not_overcharged(stack, stand_ins, tenant, tmp_path):
    with meter_on_node(stack, tmp_path) as log:
        session = tenant.session({"command": ["sleep", "987"]})
        session.becomes("running"), eventually(session.usage)
        node, main = stack.node_process(), find_commands(stack, "sleep", "987")
        node.suspend()
        try:
            for process in main:
                process.kill()
            died_at = time.time()
            time.sleep(3)
        finally:
            node.resume()
        session.becomes("failed"), eventually(lambda: session.id.encode() not in log.read_bytes())

    assert 0 < session.usage()[SESSION] <= died_at - datetime.fromisoformat(session["started_at"]).timestamp()


@only_kubernetes
def test_no_charge_lies_past_the_recorded_end_of_a_container(stack, stand_ins, tenant):
    session = tenant.session({"command": ["sleep", "986"]})
    session.becomes("running"), eventually(session.usage)

    def read_end():
        (pod,) = stack.namespace.get("pods", f"-lkimo.dev/owner={session.id}")
        return pod["status"]["containerStatuses"][0]["state"].get("terminated", {}).get("finishedAt")

    # The session stays `running`, so only the meter can end the charge.
    with stack.frozen("worker", "beat", "watcher"):
        for process in find_commands(stack, "sleep", "986"):
            process.kill()
        finished_at = eventually(read_end)
        log = stack.home.path / "meter" / "node-1.log"
        eventually(lambda: session.id.encode() not in log.read_bytes())
        assert session["state"] == "running"

    charged_until = max(row["ended_at"] for row in Invoice.draft(tenant).rows())
    assert 0 <= seconds_between(charged_until, finished_at) < 2


def test_usage_during_an_outage_is_charged_from_the_log_by_the_next_meter(stack, stand_ins, tenant):
    session, name = tenant.session().becomes("running"), "meter" if stack.namespace else "node"
    eventually(session.usage)

    with stack.supervisor_frozen():
        stack.process("web").kill()
        away_since, node_clock_s = time.time(), time.monotonic()
        log = stack.home.path / "meter" / ("node-1.log" if stack.namespace else "local.log")
        eventually(
            lambda: max(map(float, re.findall(r'"until":([\d.]+)', log.read_text()))) > node_clock_s + 3
        )
        stack.process(name).kill()

    def charged_until():
        return max(datetime.fromisoformat(row["ended_at"]) for row in Invoice.draft(tenant).rows())

    eventually(lambda: charged_until().timestamp() > away_since + 2, 60)


@only_local
def test_the_console_shows_spend_and_takes_an_invoice_from_draft_to_void(stack, tenant, page, console):
    tenant.create("projects", name="research")
    console("billing/price/?q=tier4.session"), page.get_by_role("link", name="tier4.session_s").click()
    confirm_action(page, "Change price", unit_price="0.25")
    console("billing/price/"), save_screenshot(page, "prices")
    sessions = [tenant.session(tier=4, project=project) for project in ("default", "research")]
    console(f"projects/organization/{tenant.organization}/change/")
    (
        confirm_action(page, "Give credit", amount="0.10", reason="Welcome"),
        confirm_action(page, "Set spend cap", spend_cap="500"),
    )
    save_screenshot(page, "organization")
    eventually(lambda: all(float(each["cost"]) > 0.25 for each in sessions))
    for each in sessions:
        each.delete()

    console(f"spend/?organization={tenant.organization}")
    assert sorted(page.locator("#parts td.wraps").all_inner_texts()) == ["default", "research"]
    assert page.locator("#chart [role=img]").last.bounding_box()["height"] > 0
    save_screenshot(page, "spend")
    (
        page.get_by_label("By", exact=True).select_option("meter"),
        page.get_by_role("button", name="Show").click(),
    )
    expect(page.locator("#parts td.wraps")).to_have_text(["tier4.session_s"])

    page.get_by_role("link", name="The open draft").click()
    expect(page.locator("#invoice")).to_contain_text("Lab <b>one</b>")
    invoice = Invoice.draft(tenant)
    confirm_action(page, "Finalize"), save_screenshot(page, "invoice")
    for label, start in [("PDF", b"%PDF"), ("CSV of its usage", b"meter,")]:
        with page.expect_download() as download:
            page.get_by_role("link", name=label).click()
        assert download.value.path().read_bytes().startswith(start)
    confirm_action(page, "Void", reason="A trial")
    assert (invoice["state"], invoice["reason"], invoice["credits"]) == ("void", "A trial", "0.10")
    for name in ("billing/invoice", "billing/credit", "payments/charge"):
        assert console(f"{name}/").ok
        save_screenshot(page, name.partition("/")[2] + "s")
