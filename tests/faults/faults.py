"""The faults, and the order that a seed gives them."""

import random
import signal
import threading
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial

import redis

OUTAGE = "the runtime unreachable"
SERVERS = ("postgres", "redis", "node")


class Faults:
    def __init__(self, fleet, ground, outage_s):
        self.fleet, self.ground, self.outage_s = fleet, ground, outage_s
        self.turns = defaultdict(threading.Lock)
        self.kinds = {
            **{
                f"{name} killed": partial(self.kill, name)
                for name in sorted(fleet.copies)
                if name not in SERVERS
            },
            "Redis emptied": self.empty_redis,
            "PostgreSQL restarted": self.restart_postgres,
            OUTAGE: self.cut_off_runtime,
            "pods deleted": self.delete_pods,
            "a node killed": self.kill_node,
        }

    def plan(self, seed, count):
        """Each kind once, and then any. An outage is late and rare: little happens in one."""
        chance, names = random.Random(seed), list(self.kinds)
        weights = [
            {OUTAGE: 0.5, "pods deleted": 2, "PostgreSQL restarted": 1.5}.get(name, 1) for name in names
        ]
        order = chance.sample(names, len(names))
        order.insert(-2, order.pop(order.index(OUTAGE)))
        order += chance.choices(names, weights, k=count)
        return [(name, random.Random(f"{seed}/{n}")) for n, name in enumerate(order[: count or len(names)])]

    def strike(self, name, chance):
        """Returns how. Faults overlap, but not two of one kind."""
        with self.turns[name]:
            return self.kinds[name](chance) or ""

    def kill(self, name, chance):
        copies = self.fleet.copies[name]
        chosen = copies if chance.random() < 0.3 else [chance.choice(copies)]
        for copy in chosen:
            self.fleet.kill(copy)
        return ", ".join(copy.folder.name for copy in chosen)

    def empty_redis(self, chance):
        if chance.random() < 0.5:
            with suppress(redis.ConnectionError):
                self.fleet.redis().flushall()
                return "FLUSHALL"
        self.fleet.kill(self.fleet.copies["redis"][0])
        return "SIGKILL"

    def restart_postgres(self, chance):
        how = chance.choice([signal.SIGINT, signal.SIGKILL])
        self.fleet.kill(self.fleet.copies["postgres"][0], how)
        return how.name

    def cut_off_runtime(self, chance):
        with self.ground.unreachable(chance) as how:
            time.sleep(self.outage_s)
        return how

    def delete_pods(self, chance):
        self.ground.delete_pods(chance)

    def kill_node(self, chance):
        self.ground.kill_node()
