import hashlib
import time

import pytest
from playwright.sync_api import expect
from websockets.exceptions import ConnectionClosedOK

from tests.support.api import Environment
from tests.support.waiting import eventually, run_concurrently, throughout

SLOW_START = {"command": "sleep 2; exec python3 app.py"}


@pytest.mark.quick
def test_the_demo_sleeps_and_wakes_with_its_files(stack, page):
    demo = Environment(stack.api, stack.api.all("environments", name="demo")[0])
    page.goto(stack.summary["Demo"])
    page.get_by_label("Note").fill("<b>milk</b>")
    page.get_by_role("button").click()
    expect(page.get_by_role("listitem")).to_have_text("<b>milk</b>")
    demo.patch(agent_ttl_s=1, app_ttl_s=1)
    demo.becomes("suspended")
    eventually(lambda: not demo.pods())
    demo.patch(app_ttl_s=60)
    assert page.reload().status == 503
    expect(page.get_by_role("listitem")).to_have_text("<b>milk</b>", timeout=30_000)
    demo.do("suspend")


def test_a_browser_waits_and_then_gets_the_page_that_it_asked_for(stack, page):
    environment = stack.sleeping(SLOW_START)
    waiting = page.goto(f"{environment.url}/deep/page?a=1&b=%20")
    assert (waiting.status, waiting.headers["cache-control"], waiting.headers["retry-after"]) == (
        503,
        "no-store",
        "1",
    )
    expect(page.get_by_role("heading")).to_contain_text("is starting")
    expect(page.locator("body")).to_contain_text('"target": "/deep/page?a=1&b=%20"', timeout=30_000)


def test_fifty_requests_make_one_pod_and_get_fifty_answers(stack):
    environment = stack.sleeping(env={"BACKLOG": "5"})  # Python's own servers have this backlog.
    bodies = [bytes([number]) * (number * 4000 + 1) for number in range(50)]
    calls = [
        lambda body=body: stack.request(environment, f"/{body[0]}", "POST", content=body) for body in bodies
    ]
    answers = [response.json() for response in run_concurrently(*calls)]
    assert [answer["sha256"] for answer in answers] == [hashlib.sha256(body).hexdigest() for body in bodies]
    assert {(answer["boot"], answer["times"]) for answer in answers} == {(answers[0]["boot"], 1)}
    assert environment.states() == ["starting", "active", "suspended", "starting", "active"]
    assert len(environment.pods()) == 1


def test_messages_keep_an_environment_awake_and_an_idle_stream_does_not(stack):
    environment = stack.environment(ttl=3).becomes("active")
    with stack.websocket(environment) as socket:
        for number in range(10):
            socket.send(str(number))
            assert socket.recv() == str(number)
            time.sleep(1)
    with stack.http.stream("GET", **stack.address(environment, "/events?count=10")) as stream:
        lines = stream.iter_lines()
        next(line for line in lines if line == "data: 9")
        assert environment.states() == ["starting", "active"]
        assert 1 < environment["keep_alive"]["app_s"] <= 3
        assert not "".join(lines), "The open stream does not hold it awake, and ends properly"
    assert environment.trace()[-1]["reason"] == "Both timers ran out"


def test_a_websocket_that_only_pings_is_not_activity_and_is_closed_cleanly(stack):
    environment = stack.environment(ttl=3).becomes("active")
    with (
        stack.websocket(environment, ping_interval=0.3) as socket,
        pytest.raises(ConnectionClosedOK) as closed,
    ):
        socket.recv(timeout=30)
    assert (closed.value.rcvd.code, socket.latency > 0) == (1001, True)
    assert environment["status"] == "suspended"


def test_a_request_that_is_held_or_in_progress_is_activity(stack):
    environment = stack.sleeping(SLOW_START)
    environment.patch(agent_ttl_s=1.5, app_ttl_s=1.5)
    assert stack.request(environment, "/?sleep=4").status_code == 200
    assert environment.states()[3:5] == ["starting", "active"]


def test_each_port_extends_its_own_timer(stack):
    ports = [{"name": "web", "port": 8000}, {"name": "agent", "port": 8001, "activity": "agent"}]
    command = "PORT=$PORT_AGENT python3 app.py & sleep 0.5; exec python3 app.py"
    environment = stack.environment({"ports": ports, "command": command}, ttl=3).becomes("active")
    throughout(lambda: stack.request(environment["urls"]["agent"]).is_success, 4)
    left = environment["keep_alive"]
    assert left["app_s"] == 0 < left["agent_s"]
    assert environment.states() == ["starting", "active"]


def test_a_request_between_a_suspend_and_the_pods_exit_gets_a_new_pod(stack):
    environment = stack.environment({"command": "trap 'sleep 1; exit' TERM; python3 app.py & wait"}).becomes(
        "active"
    )
    old = stack.request(environment).json()["boot"]
    environment.do("suspend")
    new = stack.request(environment, method="POST", content=b"x").json()["boot"]
    assert new != old
    throughout(lambda: stack.request(environment).json()["boot"] == new, 2)
    assert environment.states() == ["starting", "active", "suspended", "starting", "active"]


def test_the_wait_parameter_delays_the_response_until_the_object_has_settled(stack):
    template = stack.api.template(**SLOW_START)["name"]
    made = stack.api.post("environments?wait=30", json={"template": template, "name": "source"})
    assert (made.status_code, made.json()["status"]) == (201, "active")
    other = stack.environment(template=template, name="target")
    assert stack.api.read(other.path, wait=0.1)["status"] == "starting"
    published = stack.api.post(
        f"environments/{made.json()['id']}:publish?wait=60", json={"to": "target"}
    ).json()
    assert (published["status"], published["publication"]["state"]) == ("active", "done")
