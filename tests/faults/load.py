"""Simulated tenants that use all three kinds of workload, and tolerate errors and outages."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx

from kimo.core.db.ids import random_label
from tests.support.api import APP

TIMEOUT_S = 5
# A workload either ends soon after the last fault, or outlasts the round.
BRIEF_S, LASTING_S = (2, 7), 3600
MAX_LIVE = {"environments": 5, "instances": 4, "sessions": 5, "volumes": 2, "snapshots": 3}
RESERVED_NAME = "sleeper"
STATE_FIELDS = {"environments": "status", "instances": "phase"}
ENDED = {"deleted", "deleting", "error", "stopping", "stopped", "expired", "Expired", "Failed", "Deleted"}
STARTED = ("Running", "Unhealthy", "Expiring")
# If this command finds that it has run before, it starts a process that the process monitor reports.
RUN_ONCE_SCRIPT = '[ -e ran-{token} ] && exec sh -c "sleep 3; :" {alarm}-{token}; : >ran-{token}; '
RUN_ONCE_SCRIPT += "echo {token}; sleep {seconds}; echo {token}"


class ActionFailed(Exception):
    """Kimo rejected the request or was unreachable, or no object was in a suitable state."""


class Load:
    def __init__(self, fleet, api, monitor, pause_s):
        self.fleet, self.api, self.monitor, self.pause_s = fleet, api, monitor, pause_s
        self.done, self.last_error, self.wrong_responses, self.templates = Counter(), {}, set(), {}
        self.writes, self.discarded = [], set()

    def create_pools(self):
        app = {**APP, "command": [*APP["command"], self.monitor.mark]}
        idle = {"command": ["sh", "-c", "sleep 100000 & wait", self.monitor.mark]}
        for kind, definition in {"environments": app, "instances": app, "sessions": idle}.items():
            name = f"{kind}-{random_label(4)}"
            self.templates[kind] = self.api.create(
                "templates", name=name, pool_for=kind, pool_size=1, stop_grace_s=2, **definition
            )

    def deprecate_pools(self):
        for template in self.templates.values():
            self.api.post(f"templates/{template['id']}:deprecate").raise_for_status()

    @contextmanager
    def running(self, seed):
        stopping = threading.Event()
        self.reserved_environment = self.api.environment(
            name=RESERVED_NAME, template=self.templates["environments"]["name"], public=True
        )
        with ThreadPoolExecutor(len(TENANT_ACTIONS)) as threads:
            tenants = [
                threads.submit(Tenant(self, f"{seed}/{number}").work, actions, stopping)
                for number, actions in enumerate(TENANT_ACTIONS)
            ]
            try:
                yield
            finally:
                stopping.set()
        for tenant in tenants:
            tenant.result()

    def has_done(self, actions):
        """Assert that each of the named actions has succeeded at least once, and return True."""
        left = {action: self.last_error.get(action) for action in actions - self.done.keys()}
        assert not left, left
        return True

    def untried(self):
        """Return the names of the actions that have never succeeded."""
        return {action.__name__ for actions in TENANT_ACTIONS for action in actions} - self.done.keys()

    def use_live_workloads(self):
        """Use each live workload, and yield a message for each that does not work."""
        tenant = Tenant(self, "")
        tenant.write("environments", self.reserved_environment.id, 60)
        for kind, states, use in [
            ("environments", ["active", "suspended"], tenant.open_page),
            ("instances", ["Running"], tenant.open_page),
            ("sessions", ["running"], tenant.run_to_completion),
        ]:
            for each in tenant.live(kind, *states):
                try:
                    use(each)
                except ActionFailed as error:
                    # An expired workload rejects requests at once, and changes its state a moment later.
                    time.sleep(1)
                    if each["id"] in {still["id"] for still in tenant.live(kind, *states, "starting")}:
                        yield f"{each['id']} cannot be used: {error}"

    def delete_everything(self):
        tenant = Tenant(self, "")
        for kind in MAX_LIVE:
            for each in tenant.live(kind):
                if each.get("state") != "attached":
                    self.discarded.add(each.get("session_id"))  # Its final snapshot may be among these.
                    with suppress(ActionFailed):
                        tenant.delete(kind, each["id"])
        for each in tenant.call("GET", "sessions?live=false&limit=1000")["results"]:
            if each["workspace_kept_until"]:
                tenant.delete("sessions", each["id"], "?final_snapshot=false")


class Tenant:
    def __init__(self, load, seed):
        self.load, self.random = load, random.Random(seed)

    def work(self, actions, stopping):
        while True:
            for action in self.random.sample(actions, len(actions)):
                if stopping.wait(self.random.uniform(0, self.load.pause_s)):
                    return
                try:
                    action(self)
                    self.load.done[action.__name__] += 1
                except ActionFailed as error:
                    self.load.last_error[action.__name__] = error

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
        """Suspend and wake a reserved environment, which no other tenant suspends before it answers."""
        with suppress(ActionFailed):
            self.call("POST", f"{self.load.reserved_environment.path}:suspend")
        self.open_page(self.call("GET", self.load.reserved_environment.path), 3 * TIMEOUT_S)

    def open_environment(self):
        self.open_page(self.any("environments"), TIMEOUT_S)

    def run_in_environment(self):
        self.run("environments", self.any("environments"))

    def write_in_environment(self):
        self.write("environments", self.any("environments", "active", "suspended")["id"], 3 * TIMEOUT_S)

    def write_in_session(self):
        self.write("sessions", self.any("sessions", "running")["id"])

    def restart_session(self):
        ended = self.call("GET", "sessions?live=false&limit=5")["results"]
        if not (kept := [each for each in ended if each["final_snapshot_id"] and not each["volume_id"]]):
            raise ActionFailed
        self.make_room("sessions")
        self.call("POST", "sessions", restart_of=self.random.choice(kept)["id"])

    def launch(self):
        self.create("instances", team=f"team-{self.random.randrange(6)}", ttl_override=self.lifetime())

    def extend(self):
        path = f"instances/{self.any('instances', *STARTED)['id']}/extend"
        self.call("PATCH", path, ttl=self.random.choice([BRIEF_S[1] + 3, 2 * LASTING_S]))

    def restart_instance(self):
        self.do("restart", "instances", *STARTED)

    def open_instance(self):
        self.open_page(self.any("instances", *STARTED), TIMEOUT_S)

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
        """Delete a random object of that kind if the limit on their number is reached."""
        made = [each for each in self.live(kind) if each.get("trigger", "request") == "request"]
        if len(made) >= MAX_LIVE[kind]:
            self.delete(
                kind, self.random.choice([each for each in made if each.get("name") != RESERVED_NAME])["id"]
            )

    def delete(self, kind, object_id, query=""):
        self.load.discarded.add(object_id)  # The deletion may take effect even if no response arrives.
        self.call("DELETE", f"{kind}/{object_id}{query}")

    def write(self, kind, target_id, timeout_s=TIMEOUT_S):
        name = f"written-{random_label(12)}"
        path = f"{kind}/{target_id}/files/{name}"
        self.send(self.load.api, "PUT", path, content=name.encode(), timeout=timeout_s)
        self.load.writes.append((target_id, name))

    def do(self, verb, kind, *states, **body):
        self.call("POST", f"{kind}/{self.any(kind, *states)['id']}:{verb}", **body)

    def run(self, kind, target):
        words = {"token": random_label(12), "seconds": self.random.choice([0, 0, 1, 3])}
        command = RUN_ONCE_SCRIPT.format(alarm=self.load.monitor.alarm, **words)
        self.call("POST", f"{kind}/{target['id']}/runs", command=command)

    def run_to_completion(self, session):
        run = self.call("POST", f"sessions/{session['id']}/runs?wait=30", 40, command="true")
        if run["state"] != "succeeded":
            raise ActionFailed(run)

    def open_page(self, workload, timeout_s=60):
        address = self.load.fleet.address(workload.get("url") or workload["endpoint"])
        page = self.send(self.load.fleet.http, "GET", timeout=timeout_s, **address)
        if page["env"].get("FLAG") != workload.get("flag"):
            self.load.wrong_responses.add(f"Another workload answered for {workload['id']}")

    def lifetime(self):
        return self.random.choice([self.random.uniform(*BRIEF_S), LASTING_S])

    def any(self, kind, *states):
        if not (found := [each for each in self.live(kind, *states) if each.get("name") != RESERVED_NAME]):
            raise ActionFailed
        return self.random.choice(found)

    def live(self, kind, *states):
        query = "?live=true" if kind in ("instances", "sessions") else ""
        found = (
            (each[STATE_FIELDS.get(kind, "state")], each)
            for each in self.call("GET", kind + query)["results"]
        )
        return [each for state, each in found if (state in states if states else state not in ENDED)]

    def call(self, method, path, timeout_s=TIMEOUT_S, **body):
        """Call the API. After no response or a status over 500, retry once with the same idempotency key."""
        request = {
            "json": body or None,
            "timeout": timeout_s,
            "headers": {"Idempotency-Key": random_label(12)},
        }
        try:
            return self.send(self.load.api, method, path, **request)
        except ActionFailed as error:
            if not isinstance(error.__cause__, httpx.TransportError | ConnectionError):
                raise
        time.sleep(0.3)
        return self.send(self.load.api, method, path, **request)

    def send(self, client, method, url, **request):
        try:
            answer = client.request(method, url, **request)
        except httpx.TransportError as error:
            raise ActionFailed(repr(error)) from error
        description = f"{method} {answer.url.path} answered {answer.status_code}: {answer.text[:200]}"
        if answer.status_code == 500:
            self.load.wrong_responses.add(description)
        if not answer.is_success:
            raise ActionFailed(description) from ConnectionError() if answer.status_code > 500 else None
        return answer.json()


# Each list is one tenant's actions. Tenants that use the same kind race for the same objects.
TENANT_ACTIONS = [
    [Tenant.create_environment, Tenant.suspend, Tenant.restart_environment, Tenant.publish],
    [Tenant.wake, Tenant.open_environment, Tenant.run_in_environment],
    [Tenant.launch, Tenant.launch, Tenant.extend, Tenant.restart_instance, Tenant.open_instance],
    [Tenant.create_session, Tenant.run_in_session, Tenant.run_in_session, Tenant.pause, Tenant.resume],
    [Tenant.create_volume, Tenant.mount_volume, Tenant.snapshot, Tenant.restore, Tenant.run_in_session],
    [Tenant.write_in_session, Tenant.write_in_session, Tenant.restart_session],
    [Tenant.write_in_environment],
]
