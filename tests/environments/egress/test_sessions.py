"""Tests of a session's own egress and of its refusals, through the API."""

import asyncio
import json
import os
import random
import threading
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from environments.egress import recording
from environments.egress.models import EgressRefusal
from environments.egress.service import EgressService
from environments.kinds.sandboxes.models import Session
from environments.kinds.sandboxes.pods import session_spec
from environments.runtime import current
from environments.runtime.egress_filter.refusals import MAX_REFUSALS, Refusal, RefusalBuffer, RefusalReason
from environments.runtime.workloads import RuntimeUnavailable
from tests.support import cluster_tests
from tests.support.api import expect
from tests.support.console import logged_in_client, post_action
from tests.support.egress import check_outcomes, summarize
from tests.support.needs import need, needs_containers, needs_egress, on_kubernetes, on_local
from tests.support.runtimes import row_of
from tests.support.waiting import eventually


@contextmanager
def running_filter(outside, settings):
    """Run the cluster's filter on a thread, at an address of this machine's loopback."""
    need(os.geteuid() == 0, "It needs root, to listen on ports 53, 80 and 443")
    address = f"127.3.{random.randrange(256)}.{random.randrange(1, 255)}"
    settings.KUBERNETES = settings.KUBERNETES | {"egress_address": address}
    current.workloads.cache_clear()
    with asyncio.Runner() as runner:
        stopping, loop = asyncio.Event(), runner.get_loop()
        serving = EgressService(outside).serve(address, stopping, 0, 5)
        (thread := threading.Thread(target=loop.run_until_complete, args=[serving])).start()
        try:
            yield address
        finally:
            loop.call_soon_threadsafe(stopping.set)
            thread.join()


def error_of(response, status=400):
    return expect(response, status)["error"]["message"]


@on_kubernetes
def test_pods_on_a_cluster_each_reach_their_own_names(runtime, stand_in, api, outside, settings):
    template = api.create("templates", name="open", egress=True)["name"]
    response = api.post("sessions", json={"template": template, "egress": ["site.test"]})
    assert "KIMO_EGRESS_ADDRESS" in error_of(response)

    with running_filter(outside, settings) as address:
        narrowed = api.session(template=template, egress=["site.test", "intranet.test"])
        listed = api.session({"egress": ["other.test"]})
        first, second = (
            partial(runtime.output, runtime.settle(each, "running")) for each in (narrowed, listed)
        )
        reached = {"get:site.test": "hello site.test", "tls:site.test": "hello site.test"}
        refused = {
            "get:other.test": "unknown",
            "get:intranet.test": "unknown",
            "tls:site.test:other.test": "cut",
        }
        check_outcomes(first, reached | refused)
        check_outcomes(second, {"get:other.test": "hello other.test", "get:other.test:site.test": 403})
        expected = {("other.test", port, "not_allowed") for port in (53, 443)}
        expected.add(("intranet.test", 53, "private_address"))
        eventually(lambda: summarize(api.all(f"{narrowed.path}/refusals")) == expected)
        eventually(
            lambda: summarize(api.all(f"{listed.path}/refusals")) == {("site.test", 80, "not_allowed")}
        )

        def rules():
            policy = runtime.namespace.kubectl("get", "networkpolicy", f"kimo-{narrowed.id}", "-ojson")
            rules = json.loads(policy)["spec"].get("egress", [])
            return [[peer["ipBlock"]["cidr"] for peer in rule["to"] if "ipBlock" in peer] for rule in rules]

        assert rules() == [[f"{address}/32"]]
        first_spec = session_spec(row_of(narrowed))
        narrowed.do("set-egress", egress=["other.test", "8.8.8.0/24"])
        current.workloads().create(first_spec)  # As a late reconcile would.
        assert rules() == [["8.8.8.0/24"], [f"{address}/32"]]
        eventually(
            lambda: check_outcomes(first, {"get:site.test": "unknown", "dns:other.test": address}) or True
        )
        narrowed.do("set-egress", egress=False)
        assert rules() == []
        check_outcomes(first, {"dns:other.test": "unknown", f"tcp:{address}:80": "cut"})


@on_local
@needs_egress
def test_a_local_session_installs_from_the_machines_index_until_that_is_taken_away(runtime, api, monkeypatch):
    session = runtime.session(api, {"egress": True}, egress=["pypi.org"])
    shell = partial(runtime.output, session)
    assert shell("pip install -q greet && greet") == "hello from pip\n"
    check_outcomes(shell, {"dns:secret.test": "unknown"})
    buffer = RefusalBuffer()
    with closing(current.workloads().take_refusals()) as batches:
        eventually(lambda: buffer.add(next(batches)) or buffer)
    recording.store(buffer)
    assert summarize(api.all(f"{session.path}/refusals")) == {("secret.test", 53, "not_allowed")}

    def fail(*_):
        raise RuntimeUnavailable("The node is away.")

    with monkeypatch.context() as patch:
        patch.setattr(current.workloads(), "set_egress", fail)
        session.do("set-egress", 503, egress=False)
    assert runtime.pod(runtime.settle(session, "running")).egress is False
    assert shell("pip download -q --retries 0 greet 2>/dev/null || echo refused") == "refused\n"

    owner, row = logged_in_client(Session.objects.get().organization, "owner"), row_of(session)
    post_action(owner, row, "set_egress", egress="listed", destinations="A.org, *.b.org")
    assert (session["egress"], runtime.pod(session).egress) == (["*.b.org", "a.org"], ("*.b.org", "a.org"))
    assert session.do("set-egress", egress=None)["egress"] is None
    assert runtime.pod(session).egress is True


@on_local
@needs_containers
def test_a_session_is_never_given_more_than_its_template_has(runtime, api, staff):
    api.create("templates", name="listed", egress=["*.a.org", "8.8.8.0/24"], pool_size=1)
    api.create("templates", name="open", egress=True)
    staff.create("templates", name="inside", egress=["10.0.0.0/8"])
    for template, asked in [
        ("listed", True),
        ("listed", ["a.org"]),
        ("listed", ["8.0.0.0/8"]),
        ("open", ["10.1.1.1"]),
    ]:
        assert "lacks that" in error_of(staff.post("sessions", json={"template": template, "egress": asked}))
    starting = api.session(template="inside", egress=["10.1.1.1"])
    assert session_spec(row_of(starting)).egress == ("10.1.1.1/32",)
    assert "once it runs" in starting.do("set-egress", 503, egress=False)["error"]["message"]

    runtime.fill_pools(1)
    assert api.session(template="listed", egress=["b.a.org"])["start"] == "cold"
    warm = api.session(template="listed")
    assert (warm["start"], warm.do("set-egress", egress=["b.a.org"])["egress"]) == ("warm", ["b.a.org"])
    assert runtime.pod(warm).egress == ("b.a.org",)
    assert "lacks that" in warm.do("set-egress", 400, egress=["b.org"])["error"]["message"]

    Session.objects.filter(pk=starting.id).update(egress=["10.1.1.1/32", "b.org"])  # As if it were inherited.
    assert session_spec(row_of(starting)).egress == ("10.1.1.1/32",)


@on_kubernetes
def test_a_cluster_without_network_policies_gives_no_session_an_egress_of_its_own(runtime, api, settings):
    settings.ISOLATION_IS_OPTIONAL = True
    cluster_tests.assume(enforces_policies=False)
    api.create("templates", name="open", egress=True)
    response = api.post("sessions", json={"template": "open", "egress": ["8.8.8.8"]})
    assert "does not enforce NetworkPolicies" in error_of(response)


def test_refusals_add_up_are_bounded_and_go_with_their_session(api, other_org_api, organization):
    session, buffer, start = api.session(), RefusalBuffer(), datetime(2026, 1, 1, tzinfo=UTC)

    def store(second, *names):
        at = start + timedelta(seconds=second)
        for owner_id in (session.id, "env_other"):
            buffer.add(Refusal(owner_id, name, 53, RefusalReason.NOT_ALLOWED, 2, at, at) for name in names)
        recording.store(buffer)

    store(0, "often.test", "once.test")
    store(1, *(f"n{number}.test" for number in range(MAX_REFUSALS - 2)))
    store(2, "often.test", "last.test")
    first, *others = api.all(f"{session.path}/refusals")
    times = {"first_at": "2026-01-01T00:00:00Z", "last_at": "2026-01-01T00:00:02Z"}
    assert first == {"name": "often.test", "port": 53, "reason": "not_allowed", "count": 4, **times}
    assert (len(others), "once.test" in {each["name"] for each in others}) == (MAX_REFUSALS - 1, False)
    expect(other_org_api.get(f"{session.path}/refusals"), 404)
    page = logged_in_client(organization).get(f"/admin/sandboxes/session/{session.id}/change/", follow=True)
    assert ("often.test" in page.text, "Its egress does not list this name" in page.text) == (True, True)
    Session.objects.all().delete()
    assert not EgressRefusal.objects.exists()


@pytest.mark.parametrize("form", [{"egress": "listed"}, {"egress": "true"}])
def test_the_console_takes_a_templates_destinations_only_with_their_choice(api, organization, form):
    fields = {
        "name": "site",
        "organization": organization.pk,
        "tier": "1",
        "destinations": "pypi.org 1.1.1.1",
    }
    response = logged_in_client(organization, "owner").post("/admin/catalog/template/add/", fields | form)
    stored = [each["egress"] for each in api.all("templates", name="site")]
    if form["egress"] == "listed":
        assert stored == [["1.1.1.1/32", "pypi.org"]]
    else:
        assert (stored, "To use these" in response.text) == ([], True)
