import logging
from datetime import timedelta
from unittest.mock import Mock

import pytest
from django.apps import apps
from django.db import OperationalError, transaction
from django.utils import timezone
from kombu.exceptions import OperationalError as BrokerError

from environments.kinds.challenges.models import Instance
from environments.kinds.sandboxes.models import Session
from environments.pools.models import Spare
from kimo.celery import BeatScheduler, app
from kimo.core import mail, redis
from kimo.core.models import Email
from kimo.core.observability import heartbeats
from kimo.core.scheduling import concurrency, controllers, deadlines, queues, scheduler
from kimo.core.scheduling.backoff import Backoff
from kimo.core.signals import BestEffortSignal
from tests.support.cost import measure_cost
from tests.support.runtimes import run_queued
from tests.support.waiting import later, run_concurrently


@pytest.fixture
def live_watcher(monkeypatch):
    monkeypatch.setattr(heartbeats, "is_beating", lambda name: True)


def test_an_idle_tick_makes_one_query(api, live_watcher):
    assert measure_cost(scheduler.tick)[0] == 1


def test_every_model_with_a_due_at_has_a_controller():
    with_deadline = {model.__name__ for model in apps.get_models() if hasattr(model, "due_at")}
    assert with_deadline <= {
        each.rows.model.__name__ for each in controllers.registry.values() if each.rows is not None
    }


@pytest.mark.parametrize(
    ("state", "due_in_s"), [("Running", 40), ("Unhealthy", 40), ("Expiring", 100), ("running", 100)]
)
def test_find_due_finds_a_deadline_that_has_passed_or_is_within_the_lookahead(api, state, due_in_s):
    end = timezone.now() + timedelta(seconds=100)
    kind = "session" if state == "running" else "instance"
    if kind == "session":
        api.session()
        Session.objects.update(state=state, idle_at=end, due_at=None)
    else:
        api.instance()
        Instance.objects.update(state=state, expires_at=end, due_at=None)
    with later(due_in_s - 30):
        assert kind not in scheduler.find_due()[0]
        assert kind in scheduler.find_due(timedelta(seconds=30), with_rows=False)[0]
    with later(due_in_s):
        assert kind in scheduler.find_due()[0]


@pytest.mark.parametrize(("meanwhile", "is_due"), [({}, True), ({"state": "stopped"}, False)])
def test_an_unsettled_reconcile_restores_a_cleared_deadline_unless_the_state_changed(api, meanwhile, is_due):
    session = Session.objects.get(pk=api.session().id)
    Session.objects.update(due_at=None, **meanwhile)
    deadlines.reschedule(session, is_settled=False)
    assert bool(Session.objects.get().due_at) == is_due


def test_an_underfilled_pool_is_due_until_it_is_filled(api, live_watcher):
    api.template(pool_size=1)
    Spare.objects.all().delete()
    scheduler.tick(), run_queued("celery")
    assert Spare.objects.count() == 1
    assert "pool" not in scheduler.find_due()[1]


def test_an_outage_in_one_part_of_the_tick_is_a_warning(api, monkeypatch, caplog):
    monkeypatch.setattr(scheduler, "find_due", lambda: (set(), {"pool"}))
    monkeypatch.setattr(scheduler, "due_keys", Mock(side_effect=OperationalError))
    scheduler.tick()
    assert [(each.levelname, each.exc_info) for each in caplog.records] == [("WARNING", None)]


def test_a_best_effort_signal_connects_and_disconnects_like_any_signal(transactional_db):
    def receiver(**_):
        return "heard"

    signal = BestEffortSignal()
    signal.connect(receiver), signal.connect(receiver)
    assert [answer for _, answer in signal.send(None)] == ["heard"]
    assert signal.disconnect(receiver)
    assert not signal.send(None)


def test_an_outage_after_a_project_is_disabled_is_a_warning(api, staff, monkeypatch, caplog):
    instance = api.instance()
    monkeypatch.setattr(Instance, "transition_to", Mock(side_effect=OperationalError))
    assert staff.post(f"projects/{instance['project']}:disable").status_code == 200
    records = [each for each in caplog.records if each.levelno > logging.INFO]
    assert [(each.levelname, each.exc_info) for each in records] == [("WARNING", None)]


@pytest.mark.parametrize(("error", "level"), [(BrokerError, "WARNING"), (TypeError, "ERROR")])
def test_beat_logs_an_outage_as_a_warning_and_a_bug_as_an_error(monkeypatch, caplog, error, level):
    monkeypatch.setattr(app, "send_task", Mock(side_effect=error))
    beat = BeatScheduler(app)
    beat.apply_entry(beat.schedule["tick"])
    assert [each.levelname for each in caplog.records if each.levelno > logging.INFO] == [level]


def queue_length(queue):
    return redis.client().llen(queue)


def test_a_transaction_queues_one_task_for_a_key_and_a_rollback_queues_none(api):
    before = queue_length("porter")
    with transaction.atomic():
        with transaction.atomic():
            controllers.enqueue_reconcile("snapshot", "a"), controllers.enqueue_reconcile("snapshot", "b")
            transaction.set_rollback(True)
        controllers.enqueue_reconcile("snapshot", "a"), controllers.enqueue_reconcile("snapshot", "a")
        assert queue_length("porter") == before
    assert queue_length("porter") == before + 1

    controllers.enqueue_reconcile("snapshot", "a")
    assert queue_length("porter") == before + 2


def test_the_tick_stops_queuing_for_a_process_that_takes_no_tasks(api, live_watcher, monkeypatch):
    monkeypatch.setattr(queues, "UNSERVED_FROM", queue_length("courier") + 2)
    Email.objects.create(to="a@example.com")

    for _ in range(5):
        scheduler.tick()

    assert queue_length("courier") == queues.UNSERVED_FROM


def test_a_controller_with_a_backoff_makes_one_attempt_however_many_tasks_arrive(api, monkeypatch):
    monkeypatch.setattr(mail.EmailMessage, "send", attempt := Mock(side_effect=OSError))
    key = str(Email.objects.create(to="a@example.com").pk)

    for elapsed_s, attempts in [(0, 1), (299, 1), (301, 2)]:
        with later(elapsed_s):
            run_concurrently(*[lambda: controllers.reconcile("email", key)] * 4)
        assert attempt.call_count == attempts


@pytest.mark.parametrize(
    ("retries", "elapsed_s", "delay_s"),
    [(0, 0, 10), (0, 19, 10), (1, 20, 20), (2, 59, 40), (3, 60, 60), (99, 10**6, 60)],
)
def test_an_exponential_backoff_doubles_up_to_its_longest_delay(retries, elapsed_s, delay_s):
    backoff = Backoff.exponential(10, 60)
    assert (
        backoff.delay(retries)
        == backoff.delay_after(timedelta(seconds=elapsed_s))
        == timedelta(seconds=delay_s)
    )


def test_the_tick_queues_no_more_of_a_backlog_than_can_get_a_slot(api, live_watcher):
    Email.objects.bulk_create(Email(to="a@example.com") for _ in range(200))
    before = queue_length("courier")

    scheduler.tick()

    assert queue_length("courier") - before == concurrency.MAX_WAITING
