"""Tenants at work with all three kinds of workload. They take refusals and outages in their stride."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx

from kimo.core.db.ids import random_label
from tests.support.api import APP

PATIENCE_S = 5
# A workload either ends soon after the last fault, or outlasts the round.
BRIEF_S, LASTING_S = (2, 7), 3600
MOST = {"environments": 5, "instances": 4, "sessions": 5, "volumes": 2, "snapshots": 3}
SLEEPER = "sleeper"
STATE_FIELDS = {"environments": "status", "instances": "phase"}
ENDED = {"deleted", "deleting", "error", "stopping", "stopped", "expired", "Expired", "Failed", "Deleted"}
STARTED = ("Running", "Unhealthy", "Expiring")
# It sounds the alarm if it finds that it has been started before.
RUN = '[ -e ran-{token} ] && exec sh -c "sleep 3; :" {alarm}-{token}; : >ran-{token}; '
RUN += "echo {token}; sleep {seconds}; echo {token}"


class NotNow(Exception):
    """Kimo has refused, or is out of reach, or there is nothing to do it to."""


class Load:
    def __init__(self, fleet, api, witness, pause_s):
        self.fleet, self.api, self.witness, self.pause_s = fleet, api, witness, pause_s
        self.done, self.last_trouble, self.wrong_answers, self.templates = Counter(), {}, set(), {}
        self.writes, self.discarded = [], set()

    def open_pools(self):
        app = {**APP, "command": [*APP["command"], self.witness.mark]}
        idle = {"command": ["sh", "-c", "sleep 100000 & wait", self.witness.mark]}
        for kind, definition in {"environments": app, "instances": app, "sessions": idle}.items():
            name = f"{kind}-{random_label(4)}"
            self.templates[kind] = self.api.create(
                "templates", name=name, pool_for=kind, pool_size=1, stop_grace_s=2, **definition
            )

    def close_pools(self):
        for template in self.templates.values():
            self.api.post(f"templates/{template['id']}:deprecate").raise_for_status()

    @contextmanager
    def at_work(self, seed):
        stopping = threading.Event()
        self.sleeper = self.api.environment(
            name=SLEEPER, template=self.templates["environments"]["name"], public=True
        )
        with ThreadPoolExecutor(len(ROLES)) as threads:
            tenants = [
                threads.submit(Tenant(self, f"{seed}/{number}").work, deeds, stopping)
                for number, deeds in enumerate(ROLES)
            ]
            try:
                yield
            finally:
                stopping.set()
        for tenant in tenants:
            tenant.result()

    def has_done(self, deeds):
        assert not (left := {deed: self.last_trouble.get(deed) for deed in deeds - self.done.keys()}), left
        return True

    def untried(self):
        return {deed.__name__ for deeds in ROLES for deed in deeds} - self.done.keys()

    def try_everything(self):
        """What Kimo says is there must work."""
        tenant = Tenant(self, "")
        tenant.write("environments", self.sleeper.id, 60)
        for kind, states, use in [
            ("environments", ["active", "suspended"], tenant.open_page),
            ("instances", ["Running"], tenant.open_page),
            ("sessions", ["running"], tenant.run_to_its_end),
        ]:
            for each in tenant.live(kind, *states):
                try:
                    use(each)
                except NotNow as trouble:
                    time.sleep(1)  # One whose time is up is refused at once, and ended by the clock.
                    if each["id"] in {still["id"] for still in tenant.live(kind, *states, "starting")}:
                        yield f"{each['id']} cannot be used: {trouble}"

    def delete_everything(self):
        tenant = Tenant(self, "")
        for kind in MOST:
            for each in tenant.live(kind):
                if each.get("state") != "attached":
                    self.discarded.add(each.get("session_id"))  # Its final snapshot may be among these.
                    with suppress(NotNow):
                        tenant.delete(kind, each["id"])
        for each in tenant.call("GET", "sessions?live=false&limit=1000")["results"]:
            if each["workspace_kept_until"]:
                tenant.delete("sessions", each["id"], "?final_snapshot=false")


class Tenant:
    def __init__(self, load, seed):
        self.load, self.random = load, random.Random(seed)

    def work(self, deeds, stopping):
        while True:
            for deed in self.random.sample(deeds, len(deeds)):
                if stopping.wait(self.random.uniform(0, self.load.pause_s)):
                    return
                try:
                    deed(self)
                    self.load.done[deed.__name__] += 1
                except NotNow as trouble:
                    self.load.last_trouble[deed.__name__] = trouble

    def create_environment(self):
        ttl = self.lifetime()
        self.create("environments", public=True, agent_ttl_s=ttl, app_ttl_s=ttl)

    def suspend(self):
        self.do("suspend", "environments", "active", "starting")

    def restart_environment(self):
        self.do("restart", "environments", "active")

    def publish(self):
        self.do("publish", "environments", "active", "suspended", to=self.any("environments")["name"])

    def wake(self):
        """One that nobody else touches, or they would put it to sleep again before it has answered."""
        with suppress(NotNow):
            self.call("POST", f"{self.load.sleeper.path}:suspend")
        self.open_page(self.call("GET", self.load.sleeper.path), 3 * PATIENCE_S)

    def visit(self):
        self.open_page(self.any("environments"), PATIENCE_S)

    def run_in_environment(self):
        self.run("environments", self.any("environments"))

    def write_in_environment(self):
        self.write("environments", self.any("environments", "active", "suspended")["id"], 3 * PATIENCE_S)

    def write_in_session(self):
        self.write("sessions", self.any("sessions", "running")["id"])

    def carry_on(self):
        ended = self.call("GET", "sessions?live=false&limit=5")["results"]
        if not (kept := [each for each in ended if each["final_snapshot_id"] and not each["volume_id"]]):
            raise NotNow
        self.make_room("sessions")
        self.call("POST", "sessions", restart_of=self.random.choice(kept)["id"])

    def launch(self):
        self.create("instances", team=f"team-{self.random.randrange(6)}", ttl_override=self.lifetime())

    def extend(self):
        path = f"instances/{self.any('instances', *STARTED)['id']}/extend"
        self.call("PATCH", path, ttl=self.random.choice([BRIEF_S[1] + 3, 2 * LASTING_S]))

    def restart_instance(self):
        self.do("restart", "instances", *STARTED)

    def play(self):
        self.open_page(self.any("instances", *STARTED), PATIENCE_S)

    def create_session(self):
        ending = self.random.choice(["idle_timeout_s", "max_lifetime_s"])
        self.create(
            "sessions",
            **{ending: self.lifetime()},
            **{"final_snapshot": True} if self.random.random() < 0.2 else {},
        )

    def mount_volume(self):
        volume = self.any("volumes", "available")
        self.create("sessions", volume_id=volume["id"], max_lifetime_s=self.random.uniform(*BRIEF_S))

    def restore(self):
        self.create("sessions", snapshot_id=self.any("snapshots", "ready")["id"])

    def run_in_session(self):
        self.run("sessions", self.any("sessions", "provisioning", "running", "snapshotting"))

    def pause(self):
        self.do("pause", "sessions", "running")

    def resume(self):
        self.do("resume", "sessions", "paused")

    def snapshot(self):
        self.make_room("snapshots")
        self.do("snapshot", "sessions", "running", ttl=self.lifetime())

    def create_volume(self):
        self.make_room("volumes")
        self.call("POST", "volumes", size_gib=1)

    def create(self, kind, **body):
        self.make_room(kind)
        self.call("POST", kind, template=self.load.templates[kind]["name"], **body)

    def make_room(self, kind):
        made = [each for each in self.live(kind) if each.get("trigger", "request") == "request"]
        if len(made) >= MOST[kind]:
            self.delete(
                kind, self.random.choice([each for each in made if each.get("name") != SLEEPER])["id"]
            )

    def delete(self, kind, object_id, query=""):
        self.load.discarded.add(object_id)  # Even if no answer comes.
        self.call("DELETE", f"{kind}/{object_id}{query}")

    def write(self, kind, target_id, patience_s=PATIENCE_S):
        name = f"written-{random_label(12)}"
        path = f"{kind}/{target_id}/files/{name}"
        self.send(self.load.api, "PUT", path, content=name.encode(), timeout=patience_s)
        self.load.writes.append((target_id, name))

    def do(self, verb, kind, *states, **body):
        self.call("POST", f"{kind}/{self.any(kind, *states)['id']}:{verb}", **body)

    def run(self, kind, workplace):
        words = {"token": random_label(12), "seconds": self.random.choice([0, 0, 1, 3])}
        command = RUN.format(alarm=self.load.witness.alarm, **words)
        self.call("POST", f"{kind}/{workplace['id']}/runs", command=command)

    def run_to_its_end(self, session):
        run = self.call("POST", f"sessions/{session['id']}/runs?wait=30", 40, command="true")
        if run["state"] != "succeeded":
            raise NotNow(run)

    def open_page(self, workload, patience_s=60):
        address = self.load.fleet.address(workload.get("url") or workload["endpoint"])
        page = self.send(self.load.fleet.http, "GET", timeout=patience_s, **address)
        if page["env"].get("FLAG") != workload.get("flag"):
            self.load.wrong_answers.add(f"Another workload answered for {workload['id']}")

    def lifetime(self):
        return self.random.choice([self.random.uniform(*BRIEF_S), LASTING_S])

    def any(self, kind, *states):
        if not (found := [each for each in self.live(kind, *states) if each.get("name") != SLEEPER]):
            raise NotNow
        return self.random.choice(found)

    def live(self, kind, *states):
        query = "?live=true" if kind in ("instances", "sessions") else ""
        found = (
            (each[STATE_FIELDS.get(kind, "state")], each)
            for each in self.call("GET", kind + query)["results"]
        )
        return [each for state, each in found if (state in states if states else state not in ENDED)]

    def call(self, method, path, patience_s=PATIENCE_S, **body):
        """As a careful client does, it asks once more, with the same key, if it has had no answer."""
        request = {
            "json": body or None,
            "timeout": patience_s,
            "headers": {"Idempotency-Key": random_label(12)},
        }
        try:
            return self.send(self.load.api, method, path, **request)
        except NotNow as trouble:
            if not isinstance(trouble.__cause__, httpx.TransportError | ConnectionError):
                raise
        time.sleep(0.3)
        return self.send(self.load.api, method, path, **request)

    def send(self, client, method, url, **request):
        try:
            answer = client.request(method, url, **request)
        except httpx.TransportError as error:
            raise NotNow(repr(error)) from error
        said = f"{method} {answer.url.path} answered {answer.status_code}: {answer.text[:200]}"
        if answer.status_code == 500:
            self.load.wrong_answers.add(said)
        if not answer.is_success:
            raise NotNow(said) from ConnectionError() if answer.status_code > 500 else None
        return answer.json()


# Those who share a kind race for the same objects.
ROLES = [
    [Tenant.create_environment, Tenant.suspend, Tenant.restart_environment, Tenant.publish],
    [Tenant.wake, Tenant.visit, Tenant.run_in_environment],
    [Tenant.launch, Tenant.launch, Tenant.extend, Tenant.restart_instance, Tenant.play],
    [Tenant.create_session, Tenant.run_in_session, Tenant.run_in_session, Tenant.pause, Tenant.resume],
    [Tenant.create_volume, Tenant.mount_volume, Tenant.snapshot, Tenant.restore, Tenant.run_in_session],
    [Tenant.write_in_session, Tenant.write_in_session, Tenant.carry_on],
    [Tenant.write_in_environment],
]
