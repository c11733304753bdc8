"""A session on a cluster with no shared claim. This process does the reconciling."""

from environments.runtime import current
from tests.support.cluster_tests import assume
from tests.support.waiting import eventually


def test_a_sessions_files_outlive_its_pod_on_its_own_claim_which_goes_once_they_are_saved(
    api, runtime, settings
):
    settings.KUBERNETES = settings.KUBERNETES | {"workspace_claim": ""}
    settings.TIERS = [(0.5, 512, 256)]
    current.workloads.cache_clear()
    assume(user_namespaces=True)
    session = runtime.session(api, name="kept")
    assert runtime.output(session, "echo mine >note; whoami") == "user\n"
    assert list(current.volumes().list_workspaces()) == [session.id]

    runtime.lose_pod(session)
    runtime.settle(session, "failed")
    eventually(lambda: not current.volumes().list_workspaces())
    assert runtime.output(runtime.session(api, restart_of=session.id), "cat note") == "mine\n"
