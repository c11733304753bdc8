"""E2B's network rules, with the unmodified SDK. Nothing here looks up or contacts an allowed destination."""

import e2b
import pytest
from e2b import ALL_TRAFFIC, Sandbox

from tests.support.e2b import session_of
from tests.support.egress import check_outcomes, summarize
from tests.support.needs import needs_egress, only_local
from tests.support.waiting import eventually


@only_local
@needs_egress
def test_network_rules_become_the_sessions_egress(agent_api):
    rules = {"allow_out": ["*.site.test", "203.0.113.7"], "deny_out": [ALL_TRAFFIC]}
    sandbox = Sandbox.create(network=rules)
    session = session_of(agent_api, sandbox)
    assert session["egress"] == ["*.site.test", "203.0.113.7/32"]
    assert sandbox.get_info().network == rules | {"allow_public_traffic": True}
    check_outcomes(lambda command: sandbox.commands.run(command).stdout, {"dns:secret.test": "unknown"})
    refused = {("secret.test", 53, "not_allowed")}
    eventually(lambda: summarize(agent_api.all(f"{session.path}/refusals")) == refused)

    for update, stored in [
        (
            {"deny_out": ["203.0.113.0/24"], "allow_out": ["203.0.113.7"]},
            ["!203.0.113.0/24", "*", "203.0.113.7/32"],
        ),
        ({"allow_internet_access": False}, False),
        ({"allow_internet_access": False, "allow_out": ["site.test"]}, ["site.test"]),
        ({"deny_out": [ALL_TRAFFIC], "allow_out": [ALL_TRAFFIC]}, None),
        ({"deny_out": [ALL_TRAFFIC]}, False),
        ({}, None),
    ]:
        sandbox.update_network(update)
        assert session["egress"] == stored
    assert sandbox.get_info().network == {"allow_public_traffic": True}

    for update, message in [
        ({"allow_out": ["site.test"]}, "restricts nothing"),
        ({"deny_out": ["site.test"]}, "only addresses and CIDRs"),
        ({"allow_out": ["10.0.0.1"], "deny_out": [ALL_TRAFFIC]}, "lacks that"),
        ({"rules": {"site.test": [{"transform": {"headers": {"A": "b"}}}]}}, "does not decrypt"),
        ({"egress_proxy": {"address": "proxy.test:1080"}}, "egress_proxy"),
        ({"dns_servers": ["203.0.113.53"]}, "dns_servers"),
    ]:
        with pytest.raises(e2b.SandboxException, match=message):
            sandbox.update_network(update)

    agent_api.create("templates", name="ranges", egress=["203.0.113.0/24"])
    halved = Sandbox.create("ranges", network={"deny_out": ["203.0.113.0/25"]})
    assert session_of(agent_api, halved)["egress"] == ["203.0.113.128/25"]
    sandbox.kill(), halved.kill()
