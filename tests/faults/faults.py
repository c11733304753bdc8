"""The faults that a run injects, in an order that a seed determines."""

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
    def __init__(self, fleet, backend, outage_s):
        self.fleet, self.backend, self.outage_s = fleet, backend, outage_s
        self.locks = defaultdict(threading.Lock)
        self.kinds = {
            **{
                f"{name} killed": partial(self.kill, name)
                for name in sorted(fleet.replicas)
                if name not in SERVERS
            },
            "Redis emptied": self.empty_redis,
            "PostgreSQL restarted": self.restart_postgres,
            OUTAGE: self.cut_off_runtime,
            "pods deleted": self.delete_pods,
            "a node killed": self.kill_node,
        }

    def plan(self, seed, count):
        """Return (fault name, random generator) pairs: each kind once, and then kinds at random.

        The outage comes late and rarely, because little else happens during one.
        """
        rng, names = random.Random(seed), list(self.kinds)
        weights = [
            {OUTAGE: 0.5, "pods deleted": 2, "PostgreSQL restarted": 1.5}.get(name, 1) for name in names
        ]
        order = rng.sample(names, len(names))
        order.insert(-2, order.pop(order.index(OUTAGE)))
        order += rng.choices(names, weights, k=count)
        return [(name, random.Random(f"{seed}/{n}")) for n, name in enumerate(order[: count or len(names)])]

    def inject(self, name, rng):
        """Inject a fault, and return a note on its variant. Only faults of different kinds overlap."""
        with self.locks[name]:
            return self.kinds[name](rng) or ""

    def kill(self, name, rng):
        replicas = self.fleet.replicas[name]
        chosen = replicas if rng.random() < 0.3 else [rng.choice(replicas)]
        for copy in chosen:
            self.fleet.kill(copy)
        return ", ".join(copy.folder.name for copy in chosen)

    def empty_redis(self, rng):
        if rng.random() < 0.5:
            with suppress(redis.ConnectionError):
                self.fleet.redis().flushall()
                return "FLUSHALL"
        self.fleet.kill(self.fleet.replicas["redis"][0])
        return "SIGKILL"

    def restart_postgres(self, rng):
        how = rng.choice([signal.SIGINT, signal.SIGKILL])
        self.fleet.kill(self.fleet.replicas["postgres"][0], how)
        return how.name

    def cut_off_runtime(self, rng):
        with self.backend.unreachable(rng) as how:
            time.sleep(self.outage_s)
        return how

    def delete_pods(self, rng):
        self.backend.delete_pods(rng)

    def kill_node(self, rng):
        self.backend.kill_node()
