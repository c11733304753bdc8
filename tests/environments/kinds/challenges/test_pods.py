"""Tests of instances on real pods. The tests run each reconcile themselves."""

import json
import socket
from contextlib import closing
from unittest.mock import Mock

import httpx
import pytest

from environments.catalog.models import Template
from environments.kinds.challenges.models import Instance, instances
from environments.kinds.challenges.pods import instance_spec
from environments.kinds.workspaces.models import Environment
from environments.runtime import current
from environments.runtime.workloads import RuntimeUnavailable
from tests.support.api import APP, LOOPBACK_OPTIONS, expect
from tests.support.needs import needs_containers, on_kubernetes, on_local
from tests.support.runtimes import reconcile
from tests.support.waiting import eventually, later

TCP = {"ports": [{"name": "raw", "port": 9000, "protocol": "tcp"}]}
DATABASE = {"name": "db", "command": APP["command"], "port": 5432, "env": {"WHO": "db"}}


def call(instance, path="/", method="GET", **options):
    row = Instance.objects.get(pk=instance.id)
    return httpx.request(
        method, f"http://{row.pod_ip}:{row.pod_ports['web']}{path}", **LOOPBACK_OPTIONS, **options
    )


def call_tcp(endpoint):
    return eventually(lambda: httpx.get(f"http://{endpoint}/", **LOOPBACK_OPTIONS).json())


def output_of(api, runtime, script, **definition):
    instance = api.instance({"command": f"{script}; echo end; exec sleep 600", "ports": [], **definition})
    runtime.settle(instance, "Running")
    text = eventually(lambda: (logs := api.read(f"{instance.path}/logs")["logs"]).endswith("end\n") and logs)
    return instance, text.splitlines()[:-1]


def test_a_restart_keeps_the_flag_endpoint_and_expiry_and_resets_the_files(api, runtime):
    instance = runtime.settle(api.instance(TCP), "Running")
    stable_fields = lambda: [instance[field] for field in ("flag", "endpoint", "started_at", "expires_at")]  # noqa: E731
    before, first = stable_fields(), call_tcp(instance["endpoint"])
    assert first["env"]["FLAG"] == instance["flag"]
    file = f"http://{instance['endpoint']}/file?name=new"
    assert httpx.put(file, content=b"x", **LOOPBACK_OPTIONS).text == "x"
    old_spec = instance_spec(instances().get())
    assert instance.do("restart")["restarting"]
    runtime.settle(instance, "Running")
    second, pod = call_tcp(instance["endpoint"]), runtime.pod(instance)
    assert (stable_fields(), second["env"]["FLAG"], instance["restarting"]) == (
        before,
        instance["flag"],
        False,
    )
    assert (second["boot"] != first["boot"], httpx.get(file, **LOOPBACK_OPTIONS).status_code) == (True, 404)
    current.workloads().deploy(old_spec)
    assert runtime.settle(instance, "Running").states() == ["Pending", "Creating", "Running"]
    assert not runtime.pod(instance).ended_or_terminating, (
        "A late call for the generation before changes nothing"
    )
    assert call_tcp(instance["endpoint"])["boot"] == second["boot"]
    assert runtime.pod(instance).uid == pod.uid


def test_a_lost_pod_or_deployment_comes_back_at_the_same_endpoint(api, runtime):
    instance, workloads = runtime.settle(api.instance(TCP), "Running"), current.workloads()
    endpoint, first = instance["endpoint"], runtime.pod(instance)
    workloads.delete(first)
    eventually(lambda: any(pod.serving and pod.uid != first.uid for pod in workloads.list(instance.id)))
    runtime.settle(instance, "Running")
    workloads.undeploy(first.ref)
    eventually(lambda: not runtime.pod(instance))
    runtime.settle(instance, "Running")
    assert instance.states()[-2:] == ["Unhealthy", "Running"]
    assert (instance["endpoint"], call_tcp(endpoint)["env"]["FLAG"]) == (endpoint, instance["flag"])


def test_an_instance_that_fails_to_start_leaves_only_its_logs(api, runtime):
    instance = api.instance({"command": "echo no such table; exit 3", "max_instances": 1, **TCP})
    runtime.reconcile_until(instance, lambda: "CrashLoopBackOff" in instance["reason"])
    with later(50):
        reconcile(instance)
        assert instance["phase"] == "Creating"
    with later(61):
        runtime.reconcile_until(instance, lambda: instance["phase"] == "Failed")
    assert api.instance(template=instance["template"]).id != instance.id, (
        "A new instance can be launched while the failed pod still exists"
    )
    assert "exited with code 3" in runtime.settle(instance, "Failed")["reason"]
    eventually(lambda: not runtime.leftovers(instance.id))
    assert api.read(f"{instance.path}/logs") == {"logs": "no such table\n"}


def test_an_instance_that_never_becomes_ready_fails_at_its_deadline(api, runtime):
    instance = api.instance({"command": "echo waiting; sleep 600"})
    runtime.reconcile_until(instance, lambda: "waiting" in api.read(f"{instance.path}/logs")["logs"])
    with later(301):
        reconcile(instance)
    assert "not ready after 300 s. The command runs" in runtime.settle(instance, "Failed")["reason"]
    assert api.read(f"{instance.path}/logs") == {"logs": "waiting\n"}


@on_local
def test_an_instance_that_cannot_be_deployed_fails_at_its_deadline(api, runtime, monkeypatch):
    monkeypatch.setattr(current.workloads(), "deploy", Mock(side_effect=RuntimeUnavailable("no webhook")))
    instance = api.instance()
    with later(301):
        reconcile(instance)
    assert (instance["phase"], "no webhook" in instance["reason"]) == ("Failed", True)


def test_an_instance_that_is_briefly_ready_between_crashes_still_fails(api, runtime):
    instance = api.instance({"command": "sleep 1.5; exit 1", "ports": []})
    runtime.reconcile_until(
        instance, lambda: instance["phase"] == "Unhealthy" and Instance.objects.get().crashing_since
    )
    with later(61):
        runtime.reconcile_until(instance, lambda: instance["phase"] == "Failed")


def test_a_crash_long_ago_is_forgotten(api, runtime):
    instance = runtime.settle(api.instance(), "Running")
    Instance.objects.update(crashing_since=Instance.objects.get().created_at)
    reconcile(instance)
    assert Instance.objects.get().crashing_since
    with later(11):
        reconcile(instance)
    assert Instance.objects.get().crashing_since is None


def test_a_service_runs_beside_each_challenge_and_is_not_exposed(api, runtime):
    ask = "import os, urllib.request as r; print(r.urlopen(f'http://127.0.0.1:{os.environ[\"PORT_DB\"]}').read().decode())"
    script = f"until python3 -S ask.py 2>/dev/null; do sleep 0.2; done; exec {' '.join(APP['command'])}"
    api.template(name="a", command=script, files=APP["files"] | {"ask.py": ask}, services=[DATABASE])
    for instance in [api.instance(template="a", team=team) for team in "ab"]:
        runtime.settle(instance, "Running")
        database = json.loads(api.read(f"{instance.path}/logs")["logs"].splitlines()[0])
        assert (database["env"]["WHO"], database["env"]["FLAG"]) == ("db", instance["flag"])
        assert api.read(f"{instance.path}/logs", service="db")["logs"] == f"Listening as {database['boot']}\n"
        assert (list(instance["endpoints"]), list(runtime.pod(instance).ports)) == (
            ["web"],
            ["web", "_guest"],
        )
        assert "WHO" not in call(instance).json()["env"]
    assert "no service named" in api.get(f"{instance.path}/logs?service=x").text


def test_a_service_that_crashes_is_named(api, runtime):
    instance = api.instance({"services": [DATABASE | {"command": "echo disk full; exit 2"}]})
    runtime.reconcile_until(instance, lambda: "CrashLoopBackOff" in instance["reason"])
    with later(61):
        runtime.reconcile_until(instance, lambda: instance["phase"] == "Failed")
    assert "code 2" in instance["reason"]
    assert instance["reason"].endswith("in the service db")
    assert api.read(f"{instance.path}/logs") == {"logs": "disk full\n"}


def test_an_environment_has_its_services_too(api, runtime):
    writer = {"name": "writer", "command": "echo shared >note; exec sleep 600"}
    environment = runtime.settle(api.environment({"services": [writer, DATABASE]}), "active")
    assert (
        httpx.get(environment.do("ensure")["upstream"] + "/file?name=note", **LOOPBACK_OPTIONS).text
        == "shared\n"
    )
    assert api.read(f"{environment.path}/logs", service="db")["logs"].startswith("Listening as")
    assert api.read(f"{environment.path}/logs", service="writer")["logs"] == ""


@needs_containers
@pytest.mark.parametrize("path", ["/srv/secret/flag.txt", "/workspace/hidden/flag"])
def test_the_flag_is_put_in_its_file(api, runtime, path):
    instance, lines = output_of(api, runtime, f'cd /; cat {path} "$FLAG_FILE"', flag_file=path)
    assert lines == [instance["flag"]] * 2


@on_kubernetes
def test_a_user_and_capabilities_come_from_the_operators_list(api, runtime, settings):
    settings.ALLOWED_USERS, settings.ALLOWED_CAPABILITIES = (0,), ("SETUID", "CHOWN")
    script = "id -u; grep CapEff /proc/self/status; touch mine; test -w /usr/bin || echo read-only"
    instance, lines = output_of(api, runtime, script, user="root", capabilities=["cap_setuid"])
    assert lines == ["0", "CapEff:\t0000000000000080", "read-only"]
    assert (
        "is for instances"
        in expect(api.post("environments", json={"template": instance["template"]}), 400)["error"]["message"]
    )
    settings.ALLOWED_USERS = ()
    late = api.instance(template=instance["template"], team="late")
    assert "KIMO_ALLOWED_USERS" in runtime.settle(late, "Failed")["reason"]


@on_local
@needs_containers
def test_locally_any_user_is_allowed_and_further_capabilities_are_not(api, runtime, settings):
    settings.ALLOWED_CAPABILITIES = ("SYS_NICE",)
    script = "id -u; grep CapEff /proc/self/status; touch mine; test -w /usr/bin || echo read-only"
    instance, lines = output_of(api, runtime, script, user=33, capabilities=["sys_nice"])
    assert lines == ["33", "CapEff:\t0000000000800000", "read-only"]
    settings.ALLOWED_CAPABILITIES = ()
    late = api.instance(template=instance["template"], team="late")
    assert "KIMO_ALLOWED_CAPABILITIES" in runtime.settle(late, "Failed")["reason"]


def test_a_deploy_that_comes_after_the_end_is_undone(api, runtime, monkeypatch):
    instance, workloads = api.instance(), current.workloads()

    def deploy_after_delete(spec):
        monkeypatch.undo()
        instance.delete()
        runtime.settle(instance, "Deleted")
        return workloads.deploy(spec)

    monkeypatch.setattr(workloads, "deploy", deploy_after_delete)
    reconcile(instance)
    assert Instance.objects.get().due_at
    runtime.settle(instance, "Deleted")
    eventually(lambda: not runtime.leftovers(instance.id))


def test_the_sweep_removes_overdue_and_orphaned_instances(api, runtime, sweep):
    overdue, orphan, stays = (
        runtime.settle(api.instance(ttl_override=ttl), "Running") for ttl in (100, 900, 900)
    )
    Instance.objects.filter(pk=orphan.id).delete()
    Instance.objects.filter(pk=overdue.id).update(ttl_override=0.001)
    eventually(lambda: sweep() and not runtime.leftovers(overdue.id) + runtime.leftovers(orphan.id))
    assert (overdue["phase"], stays["phase"], runtime.pod(stays).serving) == ("Expired", "Running", True)


def test_an_address_is_taken_from_a_workload_of_another_kind(api, runtime):
    environment, instance = api.environment(), api.instance()
    reconcile(instance)
    pod = eventually(lambda: (pod := runtime.pod(instance)).ip and pod)
    Environment.objects.update(state="active", pod_ip=pod.ip, pod_ports=pod.ports)
    runtime.settle(instance, "Running")
    assert Environment.objects.get(pk=environment.id).pod_ip == ""


@on_local
def test_a_workspace_is_removed_despite_its_modes_and_without_following_symlinks(
    api, runtime, settings, tmp_path
):
    (tmp_path / "outside").touch()
    instance, _ = output_of(api, runtime, f"mkdir -p a/b; ln -s {tmp_path} link; chmod 0 a/b a")
    folder = settings.HOME.path / "node/files" / runtime.pod(instance).uid
    assert folder.exists()
    instance.delete()
    runtime.settle(instance, "Deleted")
    assert (folder.exists(), (tmp_path / "outside").exists()) == (False, True)


@on_kubernetes
def test_an_instance_has_a_deployment_a_service_and_a_policy_and_exposes_only_tcp(api, runtime, settings):
    settings.TCP_HOST = "play.example"
    ports = [*APP["ports"], *TCP["ports"]]
    instance = runtime.settle(
        api.instance({"ports": ports, "flag_file": "/flag", "services": [DATABASE]}), "Running"
    )
    made = {each["kind"]: each for each in runtime.leftovers(instance.id)}
    assert made.keys() == {"Deployment", "ReplicaSet", "Pod", "Service", "NetworkPolicy", "Secret"}
    assert instance["flag"] not in json.dumps([made["Deployment"], made["Pod"]])
    (port,) = made["Service"]["spec"]["ports"]
    assert (port["port"], instance["endpoints"]["raw"]) == (9000, f"play.example:{port['nodePort']}")
    assert [rule["ports"][0]["port"] for rule in made["NetworkPolicy"]["spec"]["ingress"]] == [8000, 9000]
    with closing(socket.socket()) as probe:
        assert probe.connect_ex((made["Pod"]["status"]["podIP"], 5432)) != 0


@on_kubernetes
@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ({"image": "nowhere/nothing"}, "image cannot be pulled"),
        ({"services": [{"name": "db", "image": "nowhere/nothing"}]}, "in the service db"),
        ({"user": 0}, "violates PodSecurity"),
    ],
    ids=["image", "service", "root"],
)
def test_an_instance_that_can_never_start_fails_immediately(api, runtime, settings, definition, cause):
    settings.ALLOWED_USERS = (0,)
    with runtime.restricted():
        instance = runtime.settle(api.instance(definition), "Failed")
    assert cause in instance["reason"]
    eventually(lambda: not runtime.leftovers(instance.id))


@on_kubernetes
def test_a_full_quota_delays_a_launch_but_not_a_restart(api, runtime):
    first, kubectl = runtime.settle(api.instance(), "Running"), runtime.namespace.kubectl
    kubectl("create", "quota", "one", "--hard=pods=1")
    try:
        kubectl("wait", "--for=jsonpath={.status.used.pods}=1", "quota/one")
        second = api.instance()
        runtime.reconcile_until(second, lambda: "exceeded quota" in second["reason"])
        first.do("restart")
        runtime.reconcile_until(first, lambda: not first["restarting"])
    finally:
        kubectl("delete", "quota", "one")
    runtime.settle(second, "Running")


@on_kubernetes
def test_every_live_phase_can_fail_and_be_deleted(api, staff, runtime):
    def instance_in_each_phase(project):
        api.create("projects", name=project)
        building = api.template()
        api.template(name=project, readiness={"path": "/health"}, unhealthy_threshold=1)
        Template.objects.filter(pk=building["id"]).update(state="building")
        made = {"Pending": api.instance(template=building["name"], project=project)}
        for phase, ttl in [("Running", 900), ("Unhealthy", 900), ("Expiring", 60), ("Creating", 900)]:
            made[phase] = api.instance(template=project, project=project, team=phase, ttl_override=ttl)
            reconcile(made[phase])
        call(runtime.settle(made["Unhealthy"], "Running"), "/unhealthy?seconds=600")
        for phase in ("Running", "Unhealthy", "Expiring"):
            runtime.reconcile_until(made[phase], lambda phase=phase: made[phase]["phase"] == phase)
        return made

    ended = {"Failed": instance_in_each_phase("failed"), "Deleted": instance_in_each_phase("deleted")}
    staff.post("projects/failed:disable")
    for instance in ended["Deleted"].values():
        instance.delete()
    cases = [(phase, end, each) for end, made in ended.items() for phase, each in made.items()]
    for _, _, instance in cases:
        reconcile(instance)
    for phase, end, instance in cases:
        assert runtime.settle(instance, end).states()[-2:] == [phase, end]
        eventually(lambda instance=instance: not runtime.leftovers(instance.id))
