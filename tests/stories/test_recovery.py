import signal
from contextlib import suppress

import httpx
import psutil
import psycopg
import pytest

from tests.support.api import APP, status_and_code
from tests.support.needs import only_kubernetes, only_local
from tests.support.waiting import eventually, throughout

RECOVERED = ["starting", "active", "starting", "active"]


def test_a_pod_deleted_from_outside_is_back_with_no_traffic(stack):
    environment = stack.environment().becomes("active")
    (old,) = environment.pods()
    stack.delete_pod(environment)
    eventually(lambda: environment.states() == RECOVERED)
    (new,) = environment.pods()
    assert (new["ready"], new["name"]) == (True, old["name"])
    assert new["uid"] != old["uid"]
    assert environment.trace()[2]["actor"] == "watcher"


def test_no_pod_comes_back_after_suspend_or_disable(stack):
    project = stack.api.create("projects", name="to disable")
    pair = stack.environment(), stack.environment(project=project["id"])
    for environment in pair:
        environment.becomes("active")
    pair[0].do("suspend")
    stack.api.post(f"projects/{project['id']}:disable")
    assert status_and_code(stack.request(pair[1])) == (403, "project_disabled")
    eventually(lambda: not any(each.pods() for each in pair))
    throughout(lambda: not any(each.pods() for each in pair), 4)
    assert [each.states() for each in pair] == [["starting", "active", "suspended"]] * 2
    stack.api.post(f"projects/{project['id']}:enable")
    assert eventually(lambda: stack.request(pair[1]).is_success)


def test_with_no_watcher_a_request_finds_the_loss_and_is_answered(stack):
    environment = stack.environment().becomes("active")
    old = stack.request(environment).json()["boot"]
    with stack.frozen("watcher"):
        stack.delete_pod(environment)
        eventually(lambda: not environment.pods())
        assert stack.request(environment, method="POST", content=b"x").json()["boot"] != old
    assert environment.trace()[2]["actor"] == "gateway"


@only_kubernetes
def test_a_request_never_reaches_the_pod_that_took_the_address(stack, stand_in):
    eventually(lambda: not stack.api.all("pods", helpers=True), 90)
    b = stack.sleeping(env={"WHO": "b"})
    a = stack.sleeping(env={"WHO": "a"})
    stack.request(a)
    (lost,) = a.pods()
    with stack.frozen("watcher", "beat"):
        stack.delete_pod(a)
        eventually(lambda: not a.pods())
        assert stack.request(b).json()["env"]["WHO"] == "b"
        assert b.pods()[0]["ip"] == lost["ip"]
        assert stack.request(a).json()["env"]["WHO"] == "a"


@only_kubernetes
@pytest.mark.parametrize("starts_in_outage", [False, True])
@pytest.mark.parametrize("proxy", ["gateway", "another"])
def test_a_request_never_reaches_a_starting_pod_that_took_the_address(stack, proxy, starts_in_outage):
    eventually(lambda: not stack.api.all("pods", helpers=True), 90)
    ports = [*APP["ports"], {"name": "closed", "port": 9999}]
    stranger = stack.environment({"ports": ports, "readiness": {"port": "closed"}}, env={"WHO": "stranger"})
    eventually(lambda: stranger.pods())
    stranger.do("suspend")
    eventually(lambda: not stack.api.all("pods", helpers=True))
    own = stack.sleeping(env={"WHO": "own"})
    stack.request(own)
    upstream = own.do("ensure")["upstream"]

    def visit():
        if proxy == "gateway":
            return stack.request(own).json()["env"]["WHO"]
        answer = eventually(lambda: stack.api.post(f"{own.path}:ensure").json().get("upstream"))
        return httpx.get(answer).json()["env"]["WHO"]

    with stack.frozen("watcher", "beat"):
        stack.delete_pod(own)
        eventually(lambda: not own.pods())
        stranger.do("wake")
        eventually(lambda: httpx.get(upstream).json()["env"]["WHO"] == "stranger")
        if starts_in_outage:
            with stack.proxy.failing("error"):
                stack.kill("gateway" if proxy == "gateway" else "web")
                eventually(lambda: stack.api.get(own.path).is_success)
                answer = stack.request(own) if proxy == "gateway" else stack.api.post(f"{own.path}:ensure")
                assert status_and_code(answer) == (503, "runtime_unavailable")
        assert visit() == "own"


@only_kubernetes
def test_the_watch_survives_silence_and_410(stack):
    environment = stack.environment().becomes("active")
    for fault, generation in [("silence", 2), ("expired", 3)]:
        with stack.proxy.failing(fault):
            stack.delete_pod(environment)
            eventually(
                lambda n=generation: (environment["generation"], environment["status"]) == (n, "active")
            )
    stack.delete_pod(environment)
    eventually(lambda: len(environment.trace()) == 8)


def test_a_pod_lost_while_postgres_is_down_is_replaced_when_postgres_is_back(stack):
    environment = stack.environment().becomes("active")
    eventually(lambda: len(environment.pods(helpers=True)) == 1)
    with psycopg.connect(stack.home.database_url, autocommit=True) as database:
        pending = "SELECT FROM workspaces_environment WHERE id = %s AND due_at IS NOT NULL"
        eventually(lambda: not database.execute(pending, [environment.id]).rowcount)
    postgres, supervisor, offset = stack.process("postgres"), stack.processes()[0], stack.log.stat().st_size
    supervisor.suspend()
    try:
        postgres.send_signal(signal.SIGINT)
        eventually(lambda: postgres.status() == psutil.STATUS_ZOMBIE)
        stack.delete_pod(environment)
        eventually(lambda: stack.read_log(offset).count(f"{environment.id} must wait") >= 3)
    finally:
        supervisor.resume()
    eventually(lambda: environment.states() == RECOVERED)


@only_kubernetes
def test_cached_routes_serve_while_the_api_server_answers_500(stack):
    environment = stack.environment().becomes("active")
    with stack.proxy.failing("error"):
        eventually(lambda: not stack.is_ready())
        throughout(lambda: stack.request(environment).is_success, 2)
        late = stack.environment()
        assert status_and_code(stack.request(late)) == (503, "runtime_unavailable")
    assert late.becomes("active").states() == environment.states() == ["starting", "active"]


@only_kubernetes
def test_a_gateway_that_starts_while_the_api_server_is_down_serves_once_that_is_back(stack):
    environment = stack.environment().becomes("active")
    with stack.proxy.failing("error"):
        stack.kill("gateway")
        assert status_and_code(eventually(lambda: stack.request(environment))) == (503, "runtime_unavailable")
    assert stack.request(environment).is_success
    assert environment.states() == ["starting", "active"]


@only_kubernetes
def test_ensure_answers_from_its_watch_while_the_api_server_answers_500(stack):
    environment = stack.environment().becomes("active")
    upstream = environment.do("ensure")["upstream"]

    def ensure_during_outage():
        with stack.proxy.failing("error"):
            return environment.do("ensure")["upstream"]

    assert eventually(ensure_during_outage) == upstream  # The first call only started the watch.


@only_kubernetes
def test_a_pod_stuck_on_a_dead_node_is_forced_out(stack, stand_in):
    stand_in.add_node("doomed")
    stand_in.kubectl("cordon", "node-1")
    try:
        environment = stack.environment().becomes("active")
        eventually(lambda: len(environment.pods(helpers=True)) == 1)
    finally:
        stand_in.kubectl("uncordon", "node-1")
        stand_in.kubectl("cordon", "doomed")
    stack.request(environment, "/file?name=kept", "PUT", content=b"yes")
    stand_in.kill("doomed")
    stack.delete_pod(environment)
    assert stack.request(environment, "/file?name=kept").text == "yes"
    assert [pod["node"] for pod in environment.pods()] == ["node-1"]
    stand_in.kubectl("delete", "node", "doomed")


def test_timers_and_queued_starts_survive_redis_restarting_empty(stack):
    busy, idle = stack.environment(ttl=4), stack.environment(ttl=600)
    assert stack.request(busy).is_success
    idle.becomes("active")
    with stack.frozen("worker", "watcher"):
        queued = stack.environment()
        idle.patch(agent_ttl_s=8, app_ttl_s=8)
        stack.kill("redis")
        assert stack.request(busy).is_success
    eventually(lambda: stack.request(busy).is_success and queued["status"] == "active")
    eventually(lambda: stack.request(busy).is_success and idle["status"] == "suspended")
    assert busy.states() == ["starting", "active"]
    busy.becomes("suspended")


@pytest.mark.parametrize("server", ["postgres", "redis"])
def test_traffic_flows_and_nothing_sleeps_through_an_outage(stack, server):
    environment, token = stack.environment(ttl=3, public=False), {"Kimo-Token": stack.api.key}
    assert stack.request(environment, headers=token).is_success
    process, supervisor = stack.process(server), stack.processes()[0]
    supervisor.suspend()
    try:
        process.send_signal(signal.SIGINT) if server == "postgres" else process.suspend()
        throughout(lambda: stack.request(environment, headers=token).is_success, 6)
        if server == "postgres":
            assert status_and_code(stack.api.get("me")) == (503, "unavailable")
    finally:
        supervisor.resume(), process.resume() if server == "redis" else None
    eventually(lambda: stack.request(environment, headers=token).is_success and stack.is_ready())
    throughout(lambda: stack.request(environment, headers=token).is_success, 1)
    assert environment.states() == ["starting", "active"]


def test_environments_recover_after_every_process_is_killed_during_a_start(stack):
    running = stack.environment()
    stack.request(running, "/file?name=kept", "PUT", content=b"yes")
    starting = stack.environment({"command": "sleep 1; exec python3 app.py"})
    eventually(starting.pods)
    for process in stack.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    stack.up.wait()
    stack.start()
    for environment in (running, starting):
        eventually(lambda each=environment: [pod["ready"] for pod in each.pods()] == [True])
        environment.becomes("active")
    assert stack.request(running, "/file?name=kept").text == "yes"


@only_local
def test_the_supervisor_restarts_whatever_dies(stack):
    environment = stack.environment().becomes("active")
    for name in ("web", "gateway", "worker", "beat", "watcher", "node", "postgres"):
        stack.kill(name)
    eventually(lambda: environment.states() == RECOVERED, 60)
    assert stack.request(environment).is_success
