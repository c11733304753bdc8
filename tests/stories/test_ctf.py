"""End-to-end tests of a CTF event, as its organiser, its players and its scoreboard see it."""

import html
import os
import re
import shutil
import socket
import subprocess
import time

import pytest

from tests.support.api import Instance, expect, status_and_code
from tests.support.needs import need, only_kubernetes, only_local
from tests.support.waiting import eventually

HEALTH = {"readiness": {"path": "/health"}, "unhealthy_threshold": 2}


def is_correct(stack, instance, flag):
    body = {"template": instance["template"], "team": instance["team"], "flag": flag}
    return expect(stack.api.post("/flags:check", json=body), 200)["correct"]


@pytest.mark.quick
def test_the_web_demo_is_launched_extended_with_curl_and_solved(stack):
    need(shutil.which("curl"), "This test needs curl")
    made = expect(
        stack.api.post("instances?wait=60", json={"template": "demo-web", "team": "team-alpha"}), 201
    )
    assert (made["name"], made["phase"]) == ("demo-web-team-alpha", "Running")
    command = f"""curl -X PATCH localhost:{stack.port}/api/v1/instances/demo-web-team-alpha/extend \
        -H "Authorization: Bearer $KIMO_API_KEY" -d '{{"ttl": "2h"}}'"""
    subprocess.run(
        command, shell=True, env={"PATH": os.environ["PATH"], "KIMO_API_KEY": stack.api.key}, check=True
    )
    instance = Instance(stack.api, made)
    assert instance["ttl"] == 7200
    assert "flag{" not in stack.request(instance, "/?q=Forbidden").text
    page = html.unescape(stack.request(instance, "/?q='+OR+1=1--").text)
    assert is_correct(stack, instance, re.search(r"flag\{\w+\}", page)[0])
    instance.delete()
    eventually(lambda: stack.request(made["endpoint"]).status_code == 404)
    eventually(lambda: not stack.leftovers(instance.id))


def test_the_tcp_demo_is_solved(stack):
    instance = stack.api.instance(template="demo-tcp").becomes("Running")
    host, _, port = instance["endpoint"].rpartition(":")
    with socket.create_connection((host, port), timeout=20) as shop:
        shop.sendall(b"1 flag\n-500 apple\n1 flag\n")
        shop.shutdown(socket.SHUT_WR)
        output = shop.makefile().read()
    assert "cannot afford" in output
    assert is_correct(stack, instance, re.search(r"flag\{\w+\}", output)[0])


def test_webhooks_report_ill_health_recovery_expiring_and_an_extension(stack, receiver):
    scoreboard = receiver()
    secret = stack.api.create("webhooks", url=scoreboard.url, events=["instance.*"])["secret"]
    instance = stack.api.instance(HEALTH).becomes("Running")
    url, boot = instance.url, stack.request(instance).json()["boot"]
    if stack.namespace:  # Until the kubelet confirms it, an early pass would hide so short a failure.
        stack.namespace.kubectl("wait", "pod", f"-lkimo.dev/owner={instance.id}", "--for=condition=Ready")
    stack.request(url, "/unhealthy?seconds=6")
    instance.becomes("Unhealthy")
    assert status_and_code(stack.request(url)) == (503, "not_ready")
    instance.becomes("Running")
    assert eventually(lambda: stack.request(url).json()["boot"]) == boot
    stack.request(url, "/unhealthy?seconds=600")
    instance.becomes("Unhealthy")
    stack.api.patch("projects/default", json={"closes_at": time.time() + 50})
    stack.api.patch("projects/default", json={"closes_at": None})
    instance.becomes("Unhealthy")
    assert expect(stack.api.post(f"{instance.path}:restart?wait=60"), 200)["phase"] == "Running"
    assert stack.request(url).json()["boot"] != boot
    instance.delete()
    phases = ["Pending", "Creating", "Running", "Unhealthy", "Running", "Unhealthy"]
    phases += ["Expiring", "Running", "Unhealthy", "Running", "Deleted"]
    assert instance.states() == phases
    eventually(lambda: scoreboard.types(instance.id) == [f"instance.{phase.lower()}" for phase in phases])
    assert [request.verify(secret) for request in scoreboard.requests] == stack.api.all(
        "events", subject=instance.id
    )[::-1]


def test_an_extended_instance_survives_and_an_expired_instance_leaves_nothing(stack):
    template = stack.api.template()["name"]
    saved, lost = (stack.api.instance(template=template, team=str(ttl), ttl_override=ttl) for ttl in (62, 3))
    assert saved.becomes("Expiring").extend("10 min")["phase"] == "Running"
    assert lost.becomes("Expired").states() == ["Pending", "Creating", "Running", "Expiring", "Expired"]
    eventually(lambda: not stack.leftovers(lost.id))
    assert saved.states()[2:] == ["Running", "Expiring", "Running"]
    assert stack.request(saved, "/.kimo/login").json()["target"] == "/.kimo/login", "No path is Kimo's"


def test_a_request_during_a_restart_is_held_and_a_deleted_pod_comes_back(stack):
    instance = stack.api.instance().becomes("Running")
    boot = stack.request(instance).json()["boot"]
    instance.do("restart")
    eventually(lambda: not any(pod["ready"] and pod["generation"] == 1 for pod in instance.pods()))
    answer = stack.request(instance, method="POST", content=b"x").json()
    assert (answer["boot"] != boot, answer["env"]["FLAG"]) == (True, instance["flag"])
    stack.delete_pod(instance)
    eventually(lambda: instance.states()[-2:] == ["Unhealthy", "Running"])


def test_pools_fill_hand_out_and_refill_by_themselves(stack):
    template = stack.api.template(pool_size=2, pool_for="instances")
    spares = lambda: stack.api.read(f"templates/{template['id']}")["spares"]  # noqa: E731
    eventually(lambda: spares() == 2)
    lost = next(pod["owner"] for pod in stack.api.all("pods") if not pod["project"] and pod["ready"])
    stack.delete_pod(Instance(stack.api, {"id": lost}))
    eventually(lambda: not stack.leftovers(lost) and spares() == 2)
    made = stack.api.create("instances", template=template["name"], team="alpha")
    assert (made["start"], made["phase"]) == ("warm", "Running")
    assert stack.request(made["endpoint"]).json()["env"]["FLAG"] == made["flag"]
    eventually(lambda: spares() == 2)
    stack.api.post(f"templates/{template['id']}:deprecate")
    eventually(lambda: all(pod["project"] for pod in stack.api.all("pods")))


def test_an_instance_that_expires_while_workers_are_down_is_unreachable_and_then_removed(stack):
    instance = stack.api.instance(ttl_override=4).becomes("Expiring")
    url = instance.url
    with stack.frozen("worker", "beat", "watcher"):
        eventually(lambda: stack.request(url).status_code == 404)
        assert instance["phase"] == "Expiring"
        assert stack.leftovers(instance.id)
        for name in ("worker", "beat", "watcher"):
            stack.process(name).kill()
    instance.becomes("Expired")
    eventually(lambda: not stack.leftovers(instance.id))


@only_kubernetes
def test_an_instance_expires_while_the_api_server_is_unreachable(stack):
    instance = stack.api.instance(ttl_override=4).becomes("Expiring")
    with stack.proxy.failing("error"):
        instance.becomes("Expired")
        assert stack.leftovers(instance.id)
    eventually(lambda: not stack.leftovers(instance.id))


@only_local
def test_after_the_node_is_killed_an_instance_is_back_at_its_port(stack):
    instance = stack.api.instance({"ports": [{"port": 9000, "protocol": "tcp"}]}).becomes("Running")
    endpoint = instance["endpoint"]
    boot = stack.http.get(f"http://{endpoint}").json()["boot"]
    stack.kill("node")
    eventually(lambda: stack.http.get(f"http://{endpoint}").json()["boot"] != boot)
    assert instance.becomes("Running")["endpoint"] == endpoint
