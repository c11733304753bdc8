"""`kimo up` and `kimo serve`, run as an operator runs them."""

import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.namespaces import forbidding_namespaces
from tests.support.needs import only_local
from tests.support.stack import Stack
from tests.support.waiting import eventually, free_port

KIMO = [sys.executable, "-m", "kimo"]


def startup_error(environ, **changes):
    done = subprocess.run([*KIMO, "up"], env=environ | changes, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr


def survivors(processes):
    return [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


def test_a_stop_leaves_no_process_and_the_next_start_has_all_the_data(new_stack, tmp_path):
    folder = tmp_path / ("a long name with spaces, " * 4)
    folder.mkdir()
    with new_stack(folder, KIMO_API_KEY="chosen-key", KIMO_ADMIN_PASSWORD="chosen password") as stack:
        assert (stack.summary["API key"], stack.summary["Login"]) == ("chosen-key", "admin / chosen password")
        environment = stack.environment(secret_env={"TOKEN": "hush-hush"})
        stack.request(environment, "/file?name=kept", "PUT", content=b"yes")
        processes = stack.processes()
        listening = [
            each.laddr
            for process in psutil.Process(stack.up.pid).children()
            for each in process.net_connections()
            if not each.raddr
        ]
        assert stack.stop() == 0
        assert not survivors(processes)
        assert "Traceback" not in stack.read_log()
        assert ("127.0.0.1", stack.port) in listening
        assert {address.ip for address in listening} == {"127.0.0.1"}

        assert stack.start().keys() == {"Console", "Demo", "Isolation"}
        assert stack.request(environment, "/file?name=kept").text == "yes"
        assert stack.request(environment).json()["env"]["TOKEN"] == "hush-hush"
        processes = stack.processes()
        stack.up.kill()
        eventually(lambda: not survivors(processes))
    assert "hush-hush" not in stack.read_log()
    shutil.rmtree(stack.home.sockets)


@only_local
def test_up_fails_if_the_home_or_the_port_is_in_use(stack, tmp_path):
    assert f"Another Kimo (process {stack.up.pid}) is already running" in startup_error(stack.environ)
    assert f"Port {stack.port} is already in use" in startup_error(stack.environ, KIMO_HOME=str(tmp_path))
    assert stack.is_ready()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"KIMO_PORT": "eighty"}, "KIMO_PORT is not valid"),
        ({"KIMO_LOCAL_PORTS": "20000"}, "KIMO_LOCAL_PORTS is not valid"),
        ({"KIMO_DOMAIN": "https://example.com/"}, "KIMO_DOMAIN is not valid"),
        ({"KIMO_RUNTIME": "docker"}, "local or kubernetes"),
        ({"KIMO_TCP_HOST": "play.example:1337"}, "KIMO_TCP_HOST is not valid"),
        ({"KIMO_HOME": "/dev/null/kimo"}, "cannot keep its data"),
        ({"KIMO_DATABASE_URL": "mysql://a:password@b"}, "KIMO_DATABASE_URL is not valid"),
        ({"KIMO_DATABASE_URL": "postgresql:///kimo?host=/nonexistent"}, "PostgreSQL cannot be reached"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, setting, message):
    assert message in startup_error(Stack(tmp_path).environ, **setting)


@pytest.mark.slow
def test_a_command_says_when_kimo_is_not_running(tmp_path):
    done = subprocess.run([*KIMO, "manage", "createkey"], env=Stack(tmp_path).environ, capture_output=True)
    assert (done.returncode, done.stderr.count(b"\n")) == (1, 1)
    assert b"Is Kimo running" in done.stderr


def test_data_of_a_later_format_is_left_alone(tmp_path):
    (tmp_path / "format").write_text("2")
    assert "Upgrade Kimo" in startup_error(Stack(tmp_path).environ, KIMO_HOME=str(tmp_path))


def test_without_namespaces_only_the_demos_run(new_stack, tmp_path, isolation):
    command = [*forbidding_namespaces(isolation), *KIMO, "up"]
    with new_stack(tmp_path, command, KIMO_ISOLATION="") as stack:
        line = stack.summary["Isolation"]
        assert line.startswith("NONE. Only the demos can run, because this machine cannot run containers (")
        assert "Notes" in stack.request(stack.summary["Demo"]).text
        assert "The Library" in stack.request(stack.api.instance(template="demo-web").becomes("Running")).text

        marker = tmp_path / "ran"
        touch = {"command": ["python3", "app.py"], "files": {"app.py": f"open({str(marker)!r}, 'w')"}}
        reasons = [
            stack.environment(touch).becomes("failed")["reason"],
            stack.api.instance(touch).becomes("Failed")["reason"],
            stack.api.session(template="base").becomes("failed")["state_detail"],
            stack.api.version(setup=f"touch {marker}").becomes("failed")["reason"],
        ]
        assert [each for each in reasons if line.removeprefix("NONE. ").rstrip(".") not in each] == []
        assert "KIMO_ISOLATION=optional" in line

        (demo,) = (each for each in stack.api.all("environments") if each["url"] == stack.summary["Demo"])
        run = stack.api.post(f"environments/{demo['id']}/runs?wait=30", json={"command": f"touch {marker}"})
        assert "Only the demos can run" in run.text
        assert (
            "Only the demos can run"
            in stack.api.instance(template="demo-tcp").run(f"touch {marker}")["detail"]
        )
    assert (marker.exists(), "Traceback" in stack.read_log()) == (False, False)


def test_with_optional_isolation_workloads_wait_for_free_ports_and_run_as_processes(
    new_stack, tmp_path, isolation
):
    ports = range(first := free_port(consecutive=8), first + 8)
    taken = [socket.create_server(("127.0.0.1", port)) for port in ports]
    command = [*forbidding_namespaces(isolation), *KIMO, "up"]
    with new_stack(tmp_path, command, KIMO_LOCAL_PORTS=f"{ports[0]} - {ports[-1]}") as stack:
        assert stack.summary["Isolation"].startswith("NONE. Workloads run with all of Kimo's own rights")
        environment, instance = stack.environment(), stack.api.instance({"flag_file": "/flag"})
        eventually(lambda: all("KIMO_LOCAL_PORTS" in each["reason"] for each in (environment, instance)))
        for listener in taken:
            listener.close()
        for workload in (environment.becomes("active"), instance.becomes("Running")):
            assert int(stack.request(workload).json()["env"]["PORT"]) in ports

        path = stack.request(instance).json()["env"]["FLAG_FILE"]
        assert stack.request(instance, f"/file?name={path}").text == instance["flag"] + "\n"
        assert instance.output('cat "$FLAG_FILE"') == instance["flag"] + "\n"
        session = stack.session()
        daemon = psutil.Process(int(session.output("setsid sleep 100 >/dev/null & echo $!")))
        session.do("pause")
        eventually(lambda: daemon.status() == psutil.STATUS_STOPPED)
        session.do("resume")
        processes = [daemon, psutil.Process(int(session.output("echo $PPID"))), *stack.processes()]
    assert "Traceback" not in stack.read_log()
    assert not survivors(processes)
