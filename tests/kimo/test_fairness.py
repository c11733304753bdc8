"""The queues in which tenants take turns."""

import asyncio
import threading
from collections import Counter

import pytest

from environments.gateway.turns import STEPS_PER_TURN, Turns
from kimo.core.api import admission, slots
from kimo.core.api.batched_checks import BatchedCheck
from kimo.core.errors import Unavailable
from kimo.core.scheduling.fairness import FairExecutor, current_tenant, working_for


def test_a_tenants_call_does_not_wait_behind_anothers_backlog():
    order, gate = [], threading.Event()
    with FairExecutor(1) as executor:
        executor.submit(gate.wait, 30)
        for tenant in "a" * 50 + "bb":
            with working_for(tenant):
                last = executor.submit(lambda: order.append(current_tenant.get()))
        executor.submit(order.append, "cancelled").cancel()
        failed = executor.submit(int, "x")
        gate.set()
    assert ("".join(order), last.done()) == ("abab" + "a" * 48, True)
    assert isinstance(failed.exception(), ValueError)


def test_the_gateway_takes_a_tenants_steps_in_order_and_lets_anothers_pass():
    async def run():
        turns, done = Turns(), []
        for step in [*(("a", n) for n in range(100)), ("b", 0)]:
            done.append(step) if turns.take(step[0]) else turns.defer(
                step[0], lambda step=step: done.append(step)
            )
        for _ in range(100):
            await asyncio.sleep(0)
        return done

    done = asyncio.run(run())
    assert done.pop(STEPS_PER_TURN) == ("b", 0)
    assert done == [("a", n) for n in range(100)]


class Server:
    """A RequestQueue around an application that holds each request, and its slot, until `gate` is set."""

    def __init__(self):
        self.queue, self.gate, self.started = admission.RequestQueue(self.answer), asyncio.Event(), []

    async def answer(self, scope, receive, send):
        key = scope["headers"][0][1].decode()
        if key.startswith("org"):
            admission.identify(key[:4])
        self.started.append(key)
        if b"hold" in scope["query_string"]:
            await self.gate.wait()
        await send({"status": 200})

    async def get(self, key, query=b"", address="192.0.2.1"):
        sent = []

        async def send(message):
            sent.append(message)

        scope = {"path": "/api/", "query_string": query, "headers": [(b"authorization", key.encode())]}
        await self.queue(scope | {"client": (address, 1)}, None, send)
        return sent[0]["status"]

    async def start(self, *requests):
        tasks = [asyncio.create_task(each) for each in requests]
        await asyncio.sleep(0.05)
        return tasks


def test_an_organization_cannot_take_every_slot_with_many_keys_nor_a_stranger_with_made_up_ones():
    async def run(keys, address):
        server = Server()
        for key in keys[:20]:
            await server.get(key)
        server.started.clear()
        flood = await server.start(*(server.get(key, b"hold", address) for key in keys))
        assert len(server.started) == slots.SLOTS_PER_TENANT
        assert await asyncio.wait_for(server.get("orgB"), 10) == 200
        server.gate.set()
        assert set(await asyncio.gather(*flood)) == {200}

    asyncio.run(run([f"orgA{n % 20}" for n in range(100)], "192.0.2.1"))
    asyncio.run(run([f"made up {n}" for n in range(20)] * 2 + ["more"] * 9, "192.0.2.9"))


def test_waits_past_the_limit_are_refused_at_once_and_nothing_stays_counted(monkeypatch):
    monkeypatch.setattr(admission, "MAX_WAITS", 3)
    monkeypatch.setattr(slots, "TIMEOUT_S", 0.5)

    async def run():
        server = Server()
        await server.get("orgA")
        held = await server.start(*(server.get("orgA", b"hold&wait=5") for _ in range(3)))
        others = [("orgA", b"wait"), ("orgA", b"wait=0"), ("orgA", b"await=1"), ("orgB", b"wait=1")]
        assert [await server.get(*each) for each in others] == [429, 200, 200, 200]
        held += await server.start(*(server.get("orgA", b"hold") for _ in range(5)))
        held.pop().cancel()
        assert await held.pop() == Unavailable.status
        server.gate.set()
        await asyncio.gather(*held)
        assert (server.queue._open, server.queue.slots._taken, server.queue.slots._queue.running) == (
            {},
            set(),
            {},
        )

    asyncio.run(run())


@pytest.mark.django_db
def test_waiting_requests_share_one_check_which_survives_an_outage():
    calls, found = [], Counter()

    def find(keys):
        calls.append(keys)
        if len(calls) == 2:
            raise Unavailable("Down")
        return {key for key in keys if key % 2}

    checks = BatchedCheck(find, lambda key: found.update([key]), every_s=0.3)

    async def wait(key):
        with checks.watch(key):
            answer = await checks.check(key)
            while not found:
                await asyncio.sleep(0.01)
            return answer

    async def run():
        return await asyncio.gather(*map(wait, [*range(10)] * 50))

    assert asyncio.run(run()) == [False, True] * 250
    assert (calls, found) == ([set(range(10))] * 3, Counter([1, 3, 5, 7, 9]))
