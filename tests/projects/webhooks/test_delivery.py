import email
import time
from datetime import datetime, timedelta
from itertools import pairwise

import pytest
import time_machine
from aiosmtpd.controller import Controller
from django.utils import timezone
from standardwebhooks.webhooks import WebhookVerificationError

from kimo import config
from kimo.core.scheduling import controllers
from projects.webhooks import courier, transport
from projects.webhooks.models import Attempt, Delivery, Webhook
from tests.support.api import expect, status_and_code
from tests.support.runtimes import run_due
from tests.support.waiting import eventually, free_port, later, run_concurrently


@pytest.fixture
def make_events(api):
    """Return a function that causes `count` project events."""
    return lambda count=1: [api.create("projects", name=f"é {time.monotonic_ns()}") for _ in range(count)]


@pytest.fixture
def end_deliveries(make_events, send_due):
    """Return a function that creates `count` deliveries and answers their last attempt with `status`."""

    def run(server, count, status):
        make_events(count)
        Delivery.objects.filter(state="pending").update(attempt_count=7)
        server.status = status
        send_due()

    return run


def test_a_delivery_is_signed_and_its_body_is_the_event(api, hook, make_events, send_due):
    server = hook()
    make_events(), send_due(), send_due()
    (request,), (delivery,) = server.requests, server.deliveries()
    assert request.verify(server.secret) == api.read(f"events/{request.headers['webhook-id']}")
    with pytest.raises(WebhookVerificationError):
        request._replace(body=request.body.replace(b"enabled", b"Enabled")).verify(server.secret)
    (attempt,) = delivery["attempts"]
    assert (delivery["state"], attempt["status"], attempt["response_body"]) == ("succeeded", 200, "thanks")
    assert attempt["request_headers"].items() <= request.headers.items()
    assert [change["to"] for change in api.all(f"deliveries/{delivery['id']}/trace")] == [
        "pending",
        "succeeded",
    ]
    assert server.secret not in str([api.read(server.path), delivery, list(Webhook.objects.values())])


def test_after_a_rotation_both_secrets_verify_until_the_overlap_ends(api, hook, make_events, send_due):
    server = hook()
    new = expect(api.post(f"{server.path}:rotate", json={"overlap_s": "1h"}), 200)["secret"]
    make_events(), send_due()
    assert server.requests[0].verify(server.secret) == server.requests[0].verify(new)
    with later(3601):
        make_events(), send_due()
        assert server.requests[1].verify(new)
        with pytest.raises(WebhookVerificationError):
            server.requests[1].verify(server.secret)


def test_a_changed_secret_key_is_reported_and_a_rotation_fixes_delivery(
    api, hook, make_events, send_due, settings
):
    server = hook()
    settings.SECRET_KEY = "another"
    make_events(), send_due()
    assert "Rotate the webhook's secret" in server.deliveries()[0]["reason"]
    secret = expect(api.post(f"{server.path}:rotate"), 200)["secret"]
    with later(12):
        send_due()
        assert server.requests[0].verify(secret)


def test_a_failing_delivery_is_attempted_eight_times_over_a_day_on_schedule(hook, make_events, send_due):
    server = hook(status=500)
    make_events(), send_due()
    while due_at := Delivery.objects.get().due_at:
        for offset_s, more in [(-2, 0), (0, 1)]:
            with time_machine.travel(due_at + timedelta(seconds=offset_s)):
                before = len(server.requests)
                send_due(), send_due()
                assert len(server.requests) == before + more
                assert not more or server.requests[-1].verify(server.secret)
    (delivery,) = server.deliveries()
    times = [datetime.fromisoformat(attempt["at"]) for attempt in delivery["attempts"]]
    pauses = [(second - first).total_seconds() for first, second in pairwise(times)]
    planned = [10, 30, 120, 600, 3600, 6 * 3600, 17 * 3600]
    assert pauses == pytest.approx(planned, rel=0.15)
    assert pauses != pytest.approx(planned, abs=1), "There is jitter"
    assert (delivery["state"], len({request.headers["webhook-id"] for request in server.requests})) == (
        "failed",
        1,
    )


def test_concurrent_couriers_send_each_event_once_and_in_order(api, hook):
    server = hook(["instance.*"], delay_s=0.02)
    made = [api.instance() for _ in range(6)]
    for instance in made:
        instance.delete()
    run_concurrently(*[lambda: controllers.reconcile("delivery", server.id)] * 4)
    assert [server.types(each.id) for each in made] == [
        ["instance.pending", "instance.creating", "instance.deleted"]
    ] * 6


def test_an_attempt_recorded_from_a_stale_delivery_changes_nothing(hook, make_events, send_due):
    server = hook(status=500)
    make_events()
    stale = Delivery.objects.get()
    send_due()
    before = server.deliveries()
    courier.record_attempts(Attempt(delivery=stale, status=500))
    assert server.deliveries() == before


def drip(stream):
    for byte in b"HTTP/1.1 200 OK\r\nX: " + b"x" * 50:
        stream.write(bytes([byte]))
        time.sleep(0.1)


def flood(stream):
    stream.write(b"HTTP/1.1 200 OK\r\nX-Odd: \xff\r\n\r\n\0\xff")
    for _ in range(200):
        stream.write(b"x" * 2**20)


@pytest.mark.parametrize(
    ("behaviour", "state", "reason"),
    [
        ({"delay_s": 30}, "pending", "did not answer within"),
        ({"raw": drip}, "pending", "did not answer within"),
        ({"raw": lambda stream: stream.write(b"\0\xffnonsense\r\n\r\n")}, "pending", "not valid HTTP"),
        ({"raw": lambda stream: None}, "pending", "disconnected"),
        ({"raw": flood}, "succeeded", "The receiver returned 200"),
    ],
    ids=["silent", "drip", "nonsense", "hangs up", "flood"],
)
def test_a_misbehaving_receiver_is_cut_off_and_the_reason_is_recorded(
    hook, make_events, send_due, monkeypatch, behaviour, state, reason
):
    monkeypatch.setattr(transport, "TIMEOUT_S", 1)
    server = hook(**behaviour)
    make_events(), send_due()
    (delivery,) = server.deliveries()
    assert (delivery["state"], reason in delivery["reason"]) == (state, True), delivery["reason"]
    assert len(delivery["attempts"][0]["response_body"]) <= 4096


def test_the_breaker_needs_five_ended_and_more_than_half_failed_within_the_hour(api, hook, end_deliveries):
    server = hook()
    end_deliveries(server, 4, 500)
    with later(3601):
        for count, status in [(3, 200), (3, 500)]:
            end_deliveries(server, count, status)
            assert api.read(server.path)["enabled"]
        end_deliveries(server, 1, 500)
    assert api.read(server.path)["reason"].startswith("4 of the 7 deliveries")
    assert api.all("events", subject=server.id)[0]["type"] == "webhook.disabled"


def test_each_owner_is_emailed_once_when_the_mail_server_is_back(
    api, hook, end_deliveries, settings, monkeypatch
):
    for address, role in [
        ("one@example.com", "owner"),
        ("two@example.com", "owner"),
        ("no@example.com", "member"),
    ]:
        api.create("members", email=address, role=role)
    port, inbox = free_port(), []
    monkeypatch.setenv("KIMO_EMAIL_URL", f"smtp://127.0.0.1:{port}")
    for name, value in {
        "EMAIL_BACKEND": "django.core.mail.backends.smtp.EmailBackend",
        **config.email(),
    }.items():
        setattr(settings, name, value)

    class Inbox:
        async def handle_DATA(self, server, session, envelope):
            inbox.append(email.message_from_bytes(envelope.content))
            return "250 OK"

    server = hook()
    end_deliveries(server, 7, 503)
    run_due("email")
    smtp = Controller(Inbox(), hostname="127.0.0.1", port=port)
    smtp.start()
    for minutes in (6, 12):
        with later(minutes * 60):
            run_concurrently(*[lambda: run_due("email")] * 2)
    smtp.stop()
    assert sorted(message["To"] for message in inbox) == ["one@example.com", "two@example.com"]
    text = inbox[0].get_payload(decode=True).decode()
    assert "The receiver returned 503" in text
    assert f"/admin/webhooks/webhook/{server.id}/" in text
    assert "/hook" not in text


def test_a_reenabled_webhook_has_a_reset_breaker_and_can_replay_missed_events(
    api, hook, make_events, end_deliveries, send_due
):
    server, since = hook(), {"since": timezone.now().isoformat()}
    end_deliveries(server, 1, 200), end_deliveries(server, 4, 500), make_events(2), send_due()
    assert (api.read(server.path)["enabled"], len(server.requests)) == (False, 5)
    assert status_and_code(api.post(f"{server.path}:replay", json=since)) == (409, "invalid_state_transition")
    assert expect(api.patch(server.path, json={"enabled": True}), 200)["enabled"]
    end_deliveries(server, 1, 500)
    server.status, server.requests = 200, []
    for replayed in (7, 0):
        assert expect(api.post(f"{server.path}:replay", json=since), 200) == {
            "replayed": replayed,
            "more": False,
        }
    send_due()
    assert (api.read(server.path)["enabled"], len(server.requests)) == (True, 7)


def test_a_replay_does_not_leave_retries_waiting(api, hook, make_events, send_due):
    server, since = hook(status=500), {"since": time.time()}
    make_events(), send_due()
    server.status = 200
    api.post(f"{server.path}:replay", json=since), send_due()
    assert [each["state"] for each in server.deliveries()] == ["succeeded"]


@pytest.mark.parametrize("act", ["disable", "delete"])
def test_pending_deliveries_fail_unsent_when_the_webhook_is_disabled_or_deleted(
    api, hook, make_events, send_due, act
):
    server = hook(status=500)
    make_events(), send_due()
    expect(api.post(f"{server.path}:disable") if act == "disable" else api.delete(server.path), 200)
    send_due()
    assert [(each["state"], each["reason"]) for each in server.deliveries()] == [
        ("failed", f"Its webhook is {act}d")
    ]
    assert len(server.requests) == 1


def test_a_ping_goes_to_one_webhook_once_even_if_it_is_disabled_and_does_not_count(api, hook, send_due):
    server, other = hook(status=500), hook(["*"])
    for _ in range(6):
        api.post(f"{server.path}:ping")
    send_due()
    assert [each["state"] for each in server.deliveries()] == ["failed"] * 6
    assert (api.read(server.path)["enabled"], other.requests) == (True, [])
    server.status, server.answer = 204, b""
    api.post(f"{server.path}:disable")
    answer, _ = run_concurrently(
        lambda: api.post(f"{server.path}:ping?wait=20"),
        lambda: eventually(lambda: send_due() or len(server.requests) == 7),
    )
    assert expect(answer, 200)["state"] == "succeeded"
    assert server.requests[-1].verify(server.secret)["type"] == "webhook.ping"
