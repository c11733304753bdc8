import logging
from datetime import timedelta
from unittest.mock import Mock

import pytest
from django.apps import apps
from django.db import OperationalError
from django.utils import timezone
from kombu.exceptions import OperationalError as BrokerError

from environments.controller import tasks
from environments.kinds.challenges.kind import Instances
from environments.kinds.challenges.models import Instance
from environments.kinds.sandboxes.models import Session
from environments.pools.models import Spare
from kimo.celery import Scheduler, app
from kimo.core.observability import heartbeats
from kimo.core.scheduling import agenda, deadlines
from kimo.core.signals import Nudge
from tests.support.cost import cost
from tests.support.waiting import later

# The porter and the courier look after these on rounds of their own.
NOT_THE_TICKS = {"Stretch", "Invoice", "Charge", "Email"}


@pytest.fixture
def watched(monkeypatch):
    monkeypatch.setattr(heartbeats, "is_beating", lambda name: True)


def test_an_idle_tick_makes_one_query(api, watched):
    assert cost(tasks.tick)[0] == 1


def test_every_deadline_is_on_the_agenda():
    with_deadline = {model.__name__ for model in apps.get_models() if hasattr(model, "due_at")}
    assert with_deadline - NOT_THE_TICKS <= {entry.model.__name__ for entry in agenda.ticks._entries}


@pytest.mark.parametrize(
    ("state", "due_in_s"), [("Running", 40), ("Unhealthy", 40), ("Expiring", 100), ("running", 100)]
)
def test_a_clock_is_seen_when_its_moment_is_near(api, state, due_in_s):
    end = timezone.now() + timedelta(seconds=100)
    if state == "running":
        api.session()
        Session.objects.update(state=state, idle_at=end, due_at=None)
    else:
        api.instance()
        Instance.objects.update(state=state, expires_at=end, due_at=None)
    with later(due_in_s - 30):
        assert not agenda.ticks.has_work()
        assert agenda.clocks.has_work(timedelta(seconds=30))
    with later(due_in_s):
        assert agenda.ticks.has_work()


@pytest.mark.parametrize(("meanwhile", "is_due"), [({}, True), ({"state": "stopped"}, False)])
def test_a_reconcile_with_more_to_do_outweighs_one_that_found_nothing(api, meanwhile, is_due):
    session = Session.objects.get(pk=api.session().id)
    Session.objects.update(due_at=None, **meanwhile)
    deadlines.reschedule(session, is_settled=False)
    assert bool(Session.objects.get().due_at) == is_due


def test_a_short_pool_is_on_the_agenda_until_it_is_filled(api, watched):
    api.template(pool_size=1)
    Spare.objects.all().delete()
    tasks.tick()
    assert Spare.objects.count() == 1
    assert not agenda.ticks.has_work()


def test_an_outage_in_one_part_of_the_tick_is_a_warning(api, monkeypatch, caplog):
    monkeypatch.setattr("environments.pools.lifecycle.refill_all", Mock(side_effect=OperationalError))
    tasks.tick()
    assert [(each.levelname, each.exc_info) for each in caplog.records] == [("WARNING", None)]


def test_a_nudge_connects_and_disconnects_as_any_signal_does(transactional_db):
    def receiver(**_):
        return "heard"

    nudge = Nudge()
    nudge.connect(receiver), nudge.connect(receiver)
    assert [answer for _, answer in nudge.send(None)] == ["heard"]
    assert nudge.disconnect(receiver)
    assert not nudge.send(None)


def test_an_outage_after_a_project_is_disabled_is_a_warning(api, staff, monkeypatch, caplog):
    instance = api.instance()
    monkeypatch.setattr(Instances, "heed_facts", Mock(side_effect=OperationalError))
    assert staff.post(f"projects/{instance['project']}:disable").status_code == 200
    complaints = [each for each in caplog.records if each.levelno > logging.INFO]
    assert [(each.levelname, each.exc_info) for each in complaints] == [("WARNING", None)]


@pytest.mark.parametrize(("error", "level"), [(BrokerError, "WARNING"), (TypeError, "ERROR")])
def test_beat_tells_an_outage_from_a_fault(monkeypatch, caplog, error, level):
    monkeypatch.setattr(app, "send_task", Mock(side_effect=error))
    scheduler = Scheduler(app)
    scheduler.apply_entry(scheduler.schedule["tick"])
    assert [each.levelname for each in caplog.records if each.levelno > logging.INFO] == [level]
