"""The store of CPU, memory and disk figures, the routes that fill and read it, and `kimo top`."""

from functools import partial

import pytest
from django.conf import settings as django_settings
from django.utils import timezone

from environments.kinds.workspaces.models import Environment
from environments.workloads import resource_usage
from environments.workloads.resource_usage import ResourceSample
from kimo.core import redis
from tests.support.api import APP, expect, status_and_code, wsgi_handler
from tests.support.cli import Cli, serving
from tests.support.cost import measure_cost
from tests.support.outages import without_redis
from tests.support.people import add_person
from tests.support.waiting import later

MIB = 2**20


def figures(workload, **changes):
    defaults = {"generation": 1, "cpu": 0.25, "memory_bytes": 64 * MIB, "disk_bytes": MIB}
    return {"owner_id": workload.id, **defaults, **changes}


def report(api, *pods):
    headers = {"Authorization": f"Bearer {django_settings.METER_TOKEN}"}
    return api.post("meter/resources", json={"format": 1, "pods": pods}, headers=headers)


def history(workload):
    return workload.api.read(f"{workload.path}/resources")


@pytest.fixture(autouse=True)
def tiers(settings):
    settings.TIERS = [(0.5, 256, 1024), (2, 1024, 4096)]


def test_each_kind_has_its_samples_and_the_limits_of_its_tier(api):
    service = {"name": "db", "command": APP["command"]}
    workloads = [api.environment({"services": [service]}), api.session(tier=2, name="big"), api.instance()]
    assert [(history(each)["latest"], history(each)["samples"]) for each in workloads] == [(None, [])] * 3
    expect(report(api, *(figures(each, cpu=None) for each in workloads)), 200)
    with later(5):
        expect(report(api, *map(figures, workloads)), 200)
        listed = api.all("resources")
    limits = [tuple(history(each)["limits"].values()) for each in workloads]
    assert limits == [(1, 512 * MIB, 1024 * MIB), (2, 1024 * MIB, 4096 * MIB), (0.5, 256 * MIB, 1024 * MIB)]
    for workload, entry in zip(workloads, reversed(listed), strict=True):
        shown = history(workload)
        assert [sample["cpu"] for sample in shown["samples"]] == [None, 0.25]
        assert (entry["name"], entry["limits"]) == (workload["name"], shown["limits"])
        assert entry["latest"] == shown["latest"] == shown["samples"][-1]
    assert [each["id"] for each in api.all("resources", kind="session")] == [workloads[1].id]
    assert api.all("resources", project=api.create("projects", name="empty")["id"]) == []
    assert api.get("resources?kind=pod").status_code == 400


def test_samples_age_out_and_their_number_is_bounded(api):
    instance = api.instance()
    for _ in range(resource_usage.MAX_SAMPLES + 5):
        resource_usage.append_samples({instance.id: ResourceSample(timezone.now(), 0.123456, 2**30, 2**30)})
    (key,) = redis.client().keys(f"*resources*{instance.id}")
    assert (redis.client().llen(key), 0 < redis.client().ttl(key) <= 3600) == (720, True)
    assert redis.client().memory_usage(key, samples=0) < 48 * 1024
    with later(31):
        assert (history(instance)["latest"], len(history(instance)["samples"])) == (None, 720)
        assert api.all("resources")[0]["latest"] is None
    with later(3601):
        assert history(instance)["samples"] == []


def test_only_one_sample_at_a_time_of_a_running_workloads_current_pod_is_kept(api):
    twice, replaced, ended = (api.instance() for _ in range(3))
    ended.delete()
    strangers = [figures(twice, owner_id=name) for name in ("ins-unknown", "nothing")]
    for _ in range(2):
        expect(report(api, figures(twice), figures(replaced, generation=2), figures(ended), *strangers), 200)
    assert redis.client().keys("*resources*") == [resource_usage.KEY_PREFIX + twice.id]
    assert len(history(twice)["samples"]) == 1


@pytest.mark.parametrize(("name", "disk_mib"), [("local", 1), ("kubernetes", 9)])
def test_a_workspace_on_the_shared_volume_counts_where_the_node_does_not_see_it(
    api, settings, name, disk_mib
):
    environment = api.environment()
    Environment.objects.update(workspace_bytes=9 * MIB)
    settings.RUNTIME = name
    expect(report(api, figures(environment)), 200)
    assert history(environment)["latest"]["disk_bytes"] == disk_mib * MIB


def test_a_report_needs_the_meters_token_and_sane_figures(api):
    instance = api.instance()
    assert api.post("meter/resources", json={"format": 1, "pods": [figures(instance)]}).status_code == 401
    for wrong in ({"cpu": -1}, {"cpu": "a"}, {"memory_bytes": 2**70}, {"owner_id": "a b"}):
        assert status_and_code(report(api, figures(instance, **wrong))) == (400, "invalid_request")
    assert history(instance)["samples"] == []


def test_figures_are_shown_only_to_those_who_may_see_the_workload(api, other_org_api):
    person, platform = add_person(api, "ada", "user"), api.with_new_key(project="default", only="instances")
    own, instance = api.environment(owner=person.email), api.instance()
    assert [each["id"] for each in person.all("resources")] == [own.id]
    assert person.get(f"{own.path}/resources").status_code == 200
    assert platform.get(f"instances/{instance['name']}/resources").status_code == 200
    assert (platform.get("resources").status_code, other_org_api.all("resources")) == (403, [])
    assert other_org_api.get(f"{instance.path}/resources").status_code == 404


def test_an_outage_of_redis_is_a_503(api):
    instance = api.instance()
    with without_redis():
        responses = [
            api.get("resources"),
            api.get(f"{instance.path}/resources"),
            report(api, figures(instance)),
        ]
    assert set(map(status_and_code, responses)) == {(503, "unavailable")}


def test_the_list_makes_no_query_for_each_row(api):
    template = api.template()["name"]

    def queries(team):
        (
            api.environment(template=template),
            api.session(template=template),
            api.instance(template=template, team=team),
        )
        return measure_cost(partial(api.all, "resources"))[0]

    queries("first")
    assert queries("second") == queries("third")


def test_kimo_top_sorts_workloads_and_sums_up_one(api):
    busy, large, new = api.instance(team="busy"), api.instance(team="large"), api.session()
    expect(report(api, figures(busy, cpu=0.5)), 200)
    with later(5), serving(wsgi_handler()) as url:
        expect(report(api, figures(busy, cpu=0.3), figures(large, memory_bytes=128 * MIB)), 200)
        kimo = Cli(url, api.key)
        rows = [" ".join(line.split()) for line in kimo("top").stdout.splitlines()]
        by_memory = [each["id"] for each in kimo.json("top", "--sort=memory", "--kind=instance")]
        summary = [line.split()[:2] for line in kimo("top", busy["name"]).stdout.splitlines()]
        assert "No environment or session or instance" in kimo.error("top", "nothing")
    assert rows[0] == "ID STATE CPU MEMORY DISK NAME"
    assert rows[1].startswith(f"{busy.id} Creating 0.30 / 0.50 (60%) 64 MiB / 256 MiB (25%)")
    assert (rows[3].split()[0], "- / 0.50" in rows[3]) == (new.id, True)
    assert by_memory == [large.id, busy.id]
    assert summary[1:] == [["now", "0.30"], ["average", "0.40"], ["peak", "0.50"]]
