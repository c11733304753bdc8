"""End-to-end tests of the workload kind in tests/toy_kind/, which one line of settings adds to Kimo."""

import psycopg
import pytest

from tests.conftest import RUNTIMES
from tests.support.api import Invoice
from tests.support.meters import meter_on_node
from tests.support.waiting import eventually


@pytest.fixture(params=RUNTIMES)
def stack_with_kiosks(request, new_stack, tmp_path):
    settings = {"DJANGO_SETTINGS_MODULE": "tests.toy_kind.settings", "KIMO_SWEEP_S": "2"}
    namespace = None
    if request.param == "kubernetes":
        namespace = request.getfixturevalue("stand_in").namespace()
        settings |= namespace.settings()
    with new_stack(tmp_path, **settings) as stack:
        stack.namespace = namespace
        yield stack
        assert not stack.crashes()
    if namespace:
        namespace.delete()


def test_a_new_kind_is_routed_listed_metered_counted_and_swept(stack_with_kiosks, tmp_path):
    stack, api = stack_with_kiosks, stack_with_kiosks.api
    with meter_on_node(stack, tmp_path):
        kiosk = api.create("kiosks", template=api.template()["name"])
        (url,) = kiosk["urls"].values()

        assert stack.request(url).status_code == 200  # The gateway has held it until the pod was ready.
        assert [(pod["kind"], pod["ready"]) for pod in api.all("pods", owner=kiosk["id"])] == [
            ("kiosk", True)
        ]
        eventually(lambda: "tier1.kiosk_s" in {row["meter"] for row in Invoice.draft(api).rows()}, 60)
        metrics = stack.http.get(f"{stack.origin}/metrics", headers={"Authorization": f"Bearer {api.key}"})
        assert 'kimo_workloads{kind="kiosk",state="open"} 1.0' in metrics.text

    with psycopg.connect(stack.home.database_url) as database:  # Only the sweep can notice this.
        database.execute("DELETE FROM toy_kind_kiosk")

    eventually(lambda: not stack.leftovers(kiosk["id"]), 60)
    assert stack.request(url).status_code == 404
