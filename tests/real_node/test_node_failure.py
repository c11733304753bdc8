"""A node that loses its power, and comes back."""

import time
from datetime import UTC, datetime

from tests.support.api import Node
from tests.support.waiting import eventually
from tests.support.workspace_files import final_snapshot_files, final_snapshot_of


def test_a_node_that_is_switched_off_is_not_charged_for_and_loses_no_saved_file(stack, cluster):
    node, session = Node.named(stack.api, "node-1"), stack.session()
    environment = stack.environment(ttl=3600).becomes("active")
    stack.request(environment, "/file?name=work", "PUT", content="theirs")
    session.output("echo mine >work; sync")
    eventually(lambda: session.usage() and environment.usage())

    with cluster.switched_off():
        time.sleep(1)
        after = {"from": datetime.now(UTC).isoformat()}
        node.becomes("unhealthy")
        assert session.becomes("failed")["state_reason"] == "host_failure"
        dark = after | {"to": datetime.now(UTC).isoformat()}

    node.becomes("ready")
    final_snapshot_of(session).becomes("ready", 60)
    assert final_snapshot_files(session) == {"work": b"mine\n"}
    eventually(lambda: stack.request(environment, "/file?name=work").text == "theirs", 60)
    for workload in (session, environment):
        rows = stack.api.all("usage", subject=workload.id, **dark)
        assert [row for row in rows if row["meter"].startswith("tier")] == []
    eventually(lambda: not stack.leftovers(session.id))
