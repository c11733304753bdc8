from functools import partial

from environments.controller.sweep import sweep
from environments.gateway import targets
from environments.kinds.challenges.models import Instance
from kimo.core.scheduling import scheduler
from projects.webhooks.models import Delivery, Event
from tests.support.cost import insert_copies, measure_cost
from tests.support.needs import on_local


@on_local
def test_history_does_not_increase_the_rows_read(api, runtime):
    webhook = api.create("webhooks", url="https://scoreboard.example")["id"]
    past = api.instance(team="past")
    past.delete()
    live = runtime.settle(api.instance(template=past["template"]), "Running")
    seat = {"template": live["template"], "team": "alpha"}
    paths = ["instances?live=true", "instances?phase=Running", f"instances/{live['name']}", "pods"]
    paths += [f"{path}?limit=1" for path in ("instances", "events", f"webhooks/{webhook}/deliveries")]
    work = {path: partial(api.get, path) for path in [*paths, f"events?subject={live.id}"]}
    work |= {
        "launch": partial(api.post, "instances", json=seat),
        "check": partial(api.post, "/flags:check", json={**seat, "flag": live["flag"]}),
        "route": partial(targets.load, [Instance.objects.get(pk=live.id).host]),
        "tick": scheduler.tick,
        "sweep": sweep,
    }
    copies = {"id": "'copy-' || n", "created_at": "now()"}
    insert_copies(Instance(pk=past.id), **copies, host="'h' || n", flag_digest="'f' || n", due_at="NULL")
    insert_copies(Event.objects.first(), **copies, sequence="n + 1000000000", subject="'copy-' || n")
    insert_copies(Delivery.objects.first(), **copies, state="'succeeded'", due_at="NULL")
    for name, each in work.items():
        assert getattr(each(), "status_code", 200) == 200, name
        assert measure_cost(each)[1] < 50, name
    assert measure_cost(lambda: Instance.objects.filter(reason="none").count())[1] >= 20_000, (
        "The measurement detects a full scan"
    )


def test_a_list_makes_no_query_for_each_row(api):
    def queries():
        api.instance({"pool_size": 1, "pool_for": "instances"})
        return [measure_cost(partial(api.all, path))[0] for path in ("instances", "events", "templates")]

    assert queries() == queries() == queries()
