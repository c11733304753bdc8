"""Metering with default settings, against a kubelet with a self-signed certificate."""

import time
from datetime import UTC, datetime

from tests.real_node.pods import pod_of, timestamp
from tests.support.api import status_and_code
from tests.support.cli import Cli
from tests.support.waiting import eventually

METER = "tier1.session_s"


def charged(stack, session, **period):
    rows = stack.api.all("usage", subject=session.id, meter=METER, **period)
    return sum(float(row["quantity"]) for row in rows)


def bound_clock_lag(session):
    """Return at most how far the node's date is behind this machine's. It began at a whole second."""
    return min(-float(session.output("date +%s.%N")) + time.time() for _ in range(8))


def test_a_session_is_charged_while_it_runs_and_not_past_its_containers_recorded_end(stack):
    session = stack.session({"command": "until [ -e stop ]; do sleep 1; done; exit 3"})
    eventually(lambda: charged(stack, session) > 10)
    lag_s = bound_clock_lag(session)
    # A finalizer keeps the pod's status, which would otherwise go with the pod.
    name = pod_of(stack, session)["metadata"]["name"]
    finalizers = '--patch={{"metadata": {{"finalizers": {}}}}}'.format
    stack.namespace.kubectl("patch", "pod", name, "--type=merge", finalizers('["test/keep"]'))
    try:
        session.start("touch stop")
        state = eventually(
            lambda: pod_of(stack, session)["status"]["containerStatuses"][0]["state"]["terminated"]
        )
    finally:
        stack.namespace.kubectl("patch", "pod", name, "--type=merge", finalizers("null"))
    session.becomes("failed")
    time.sleep(10)

    running_at = next(timestamp(each["at"]) for each in session.trace() if each["to"] == "running")
    ended_at = timestamp(state["finishedAt"]) + lag_s
    assert ended_at - running_at - 3 < charged(stack, session) <= ended_at - running_at
    assert charged(stack, session, **{"from": datetime.fromtimestamp(ended_at, UTC).isoformat()}) == 0


def test_a_spend_cap_ends_a_session(stack):
    stack.api.create("projects", name="capped", spend_cap="0.0001")
    session = stack.api.session(project="capped")
    assert session.becomes("stopped")["state_reason"] == "spend_cap"


def test_the_doctor_hears_the_meter_writes_to_the_claim_and_finds_no_policy_enforced(stack):
    report = Cli(stack.api.origin, stack.api.key).json("doctor")
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    complaints = "\n".join(each["detail"] for each in report["checks"] if each["status"] != "ok")
    assert [statuses[name] for name in ("meters", "claim", "users", "objects")] == ["ok"] * 4, complaints
    assert statuses["policies"] == "warning", complaints
    stranger = stack.api.with_new_key(organization=stack.api.create("organizations", name="Second")["id"])
    template = stranger.create("templates", name="theirs")["name"]
    assert status_and_code(stranger.post("sessions", json={"template": template})) == (
        403,
        "isolation_required",
    )
