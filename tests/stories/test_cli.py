"""End-to-end tests of the `kimo` command."""

import hashlib
import os
import pty
import select
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager
from subprocess import DEVNULL, PIPE

import pytest

from kimo.core.db.ids import random_label
from tests.support.api import APP, COUNT_SLEEP_PROCESSES
from tests.support.build_services import FROM_BUSYBOX, require_build_services
from tests.support.cli import Cli
from tests.support.needs import only_local
from tests.support.waiting import eventually


@pytest.fixture
def kimo(stack):
    return Cli(stack.origin, stack.api.key, KIMO_HOME=None)


@pytest.fixture
def start(stack):
    """Return a context manager that runs `kimo` as a subprocess, for tests of real pipes and signals."""

    @contextmanager
    def started(*words, **options):
        environ = os.environ | {"KIMO_URL": stack.origin, "KIMO_API_KEY": stack.api.key}
        options = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE, **options}
        with subprocess.Popen([sys.executable, "-m", "kimo", *words], env=environ, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    return started


def endings(stack, count):
    newest = stack.api.all("sessions", limit=count)
    return {(each["state"] in ("stopping", "stopped"), each["state_reason"]) for each in newest}


def test_run_streams_input_and_output_in_a_fresh_sandbox(stack, start, tmp_path):
    (tmp_path / "talk.sh").write_text(
        'echo "$WORD"; read -r line; echo "$line" >&2; sha256sum; ls -A; exit 7'
    )
    noise = os.urandom(2**21)
    with start("run", "-e", "WORD=first", "--copy", tmp_path / "talk.sh", "sh", "talk.sh", stdin=PIPE) as run:
        assert run.stdout.readline() == b"first\n"  # The command is still waiting for its input.
        out, err = run.communicate(b"second\n" + noise)
    assert (run.returncode, out.split()[0].decode()) == (7, hashlib.sha256(noise).hexdigest())
    assert err.endswith(b"second\n")
    assert stack.api.all("sessions", limit=1)[0]["template"] == "base"
    assert endings(stack, 1) == {(True, "client_delete")}


@only_local
def test_run_deletes_its_sandbox_after_a_signal_or_a_broken_pipe(stack, start):
    for signum in (signal.SIGINT, signal.SIGTERM):
        with start("run", "--", "echo up; sleep 100") as run:
            assert run.stdout.readline() == b"up\n"
            run.send_signal(signum)
            assert run.wait() == 128 + signum
    with start("run", "while echo more; do sleep 0.05; done") as run:
        assert run.stdout.readline() == b"more\n"
        run.stdout.close()
        assert run.wait() == 141
        assert b"Traceback" not in run.stderr.read()
    assert endings(stack, 3) == {(True, "client_delete")}


@only_local
def test_the_exit_code_of_exec_tells_how_the_command_ended(stack, start):
    session = stack.session()

    def outcome(*words, text=b""):
        with start("exec", session.id, *words, stdin=PIPE) as run:
            out, err = run.communicate(text)
        return run.returncode, out, err.decode()

    assert outcome("-e", "A=é", "--", "sh", "-c", r'cat; printf "$A\377"', text=b"a")[:2] == (
        0,
        b"a\xc3\xa9\xff",
    )
    assert outcome("no-such-program", "-l")[0] == 127
    code, _, stderr_text = outcome("--timeout", "0.2", "sleep", "100")
    assert (code, "timeout" in stderr_text) == (124, True)
    code, out, stderr_text = outcome("head -c 17000000 /dev/zero")
    assert (code, len(out), "the rest was lost" in stderr_text) == (125, 2**24, True)

    with start("exec", session.id, "sleep 100 & echo up; wait", stdin=PIPE) as run:  # Its input stays open.
        assert run.stdout.readline() == b"up\n"
        run.send_signal(signal.SIGINT)
        assert run.wait() == 130
    eventually(lambda: session.output(COUNT_SLEEP_PROCESSES) == "0\n")
    assert session.output("ls -A") == ""


@only_local
def test_input_and_a_followed_log_outlast_the_web_process(stack, start, tmp_path):
    session = stack.session({"command": "i=0; while echo $((i += 1)); do sleep 0.002; done"})
    noise = os.urandom(20 * 2**20)
    (tmp_path / "input").write_bytes(b"up\n" + noise)
    command = "head -c 3; until [ -e go ]; do sleep 0.05; done; sha256sum"
    with (
        (tmp_path / "input").open("rb") as file,
        start("logs", "-f", "-n", "1", session.id) as logs,
        start("exec", session.id, command, stdin=file) as run,
    ):
        first = int(logs.stdout.readline())
        # The first chunk has begun to arrive. It overfills the command's pipe, so its request is in progress.
        assert run.stdout.readline() == b"up\n"
        stack.kill("web")
        eventually(lambda: session.output("touch go") == "")
        assert run.communicate()[0].split()[0].decode() == hashlib.sha256(noise).hexdigest()
        last = int(stack.api.read(f"{session.path}/logs", lines=1)["logs"])
        assert [int(logs.stdout.readline()) for _ in range(first, last)] == [*range(first + 1, last + 1)]

    with open("/dev/zero") as endless, start("exec", session.id, "head -c 2", stdin=endless) as run:  # noqa: PTH123
        assert (*run.communicate(), run.returncode) == (b"\0\0", b"", 0)


def test_a_shell_is_raw_follows_the_window_and_leaves_the_terminal_as_it_was(stack, start):
    session, (keyboard, terminal), screen = stack.session(), pty.openpty(), bytearray()
    termios.tcsetwinsize(terminal, (30, 100))
    before = termios.tcgetattr(terminal)

    def type_and_expect(keys, expected):
        os.write(keyboard, keys)
        while expected not in screen:
            assert select.select([keyboard], [], [], 60)[0], screen
            screen.extend(os.read(keyboard, 4096))

    with start("shell", session.id, stdin=terminal, stdout=terminal) as shell:
        eventually(lambda: not termios.tcgetattr(terminal)[3] & termios.ICANON)
        type_and_expect(b"stty size\r", b"30 100")
        termios.tcsetwinsize(terminal, (40, 120))
        shell.send_signal(signal.SIGWINCH)
        eventually(lambda: stack.api.all(f"{session.path}/terminals")[0]["cols"] == 120)
        type_and_expect(b"stty size; sh -c 'echo sle\"\"eping; exec sleep 100'\r", b"sleeping")
        type_and_expect(b"\x03", b"^C")
        type_and_expect(b"echo $((6 * 7))x; exit 5\r", b"42x")
        assert shell.wait() == 5
    assert b"40 120" in screen
    assert termios.tcgetattr(terminal) == before
    assert stack.api.all(f"{session.path}/terminals") == []
    os.close(keyboard), os.close(terminal)


def test_cp_copies_a_folder_in_and_out(stack, kimo, tmp_path):
    session = stack.session()
    files = {"a b/c%?#.txt": b"text", os.fsdecode(b"\xff"): b"", "run.sh": os.urandom(2**20 + 1)}
    for name, content in files.items():
        (tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "src" / name).write_bytes(content)
    (tmp_path / "src/run.sh").chmod(0o755), (tmp_path / "src/empty").mkdir()
    (tmp_path / "src/given").symlink_to("nowhere")
    assert kimo.json("cp", tmp_path / "src", f"{session.id}:")["files"] == 4
    kimo("cp", "-", f"{session.id}:/workspace/src/piped", stdin=b"piped")
    session.output("test -x src/run.sh && ln -s /etc src/link && mkfifo src/pipe")

    back = tmp_path / "back"
    assert kimo.json("cp", f"{session.id}:src", back)["skipped"] == ["src/pipe"]
    assert [str((back / name).readlink()) for name in ("link", "given")] == ["/etc", "nowhere"]
    found = {str(path.relative_to(back)): path.read_bytes() for path in back.rglob("*") if path.is_file()}
    assert found == files | {"piped": b"piped"}
    assert list((back / "empty").iterdir()) == []
    kimo("cp", f"{session.id}:src/run.sh", tmp_path)
    assert os.access(tmp_path / "run.sh", os.X_OK)
    assert kimo("cp", f"{session.id}:src/piped", "-").stdout == "piped"
    assert f"{session.id}:gone: " in kimo.error("cp", f"{session.id}:gone", tmp_path)


@only_local
def test_objects_are_waited_for_and_their_logs_followed(stack, kimo, start):
    script = "echo one; until [ -e go ]; do sleep 0.05; done; echo two; exec sleep 100"
    name = kimo.json("templates", "create", f"t{random_label(8)}", "--command", script)["name"]
    session = kimo.json("sessions", "create", name)
    assert session["state"] == "running"
    with start("logs", "-f", session["id"]) as logs:
        assert logs.stdout.readline() == b"one\n"
        kimo("cp", "-", f"{session['id']}:go")
        assert logs.stdout.readline() == b"two\n"
        assert kimo.json("sessions", "pause", session["id"])["state"] == "paused"
        kimo("sessions", "resume", session["id"])
        assert kimo.json("snapshots", "create", session["id"])["state"] == "ready"
        assert kimo.json("sessions", "delete", session["id"])["state"] == "stopped"
        assert (logs.wait(), logs.stdout.read()) == (0, b"")

    instance = kimo.json("instances", "create", stack.api.template()["name"], "alpha")
    assert kimo.json("instances", "extend", instance["name"], "2h")["ttl"] == 7200
    assert kimo.json("instances", "check", instance["template"], "alpha", instance["flag"])["correct"]
    assert kimo("open", instance["name"], "--no-browser").stdout == instance["endpoint"] + "\n"

    broken = stack.api.template(command="echo no config; exit 3", ports=APP["ports"])["name"]
    assert "no config" in kimo.error("sessions", "create", broken)


@only_local
def test_apply_builds_a_folder_and_shows_the_build(stack, kimo, build_services, tmp_path):
    (context := tmp_path / "context.tar.gz").write_bytes(
        require_build_services(build_services).busybox_context()
    )
    subprocess.run(["tar", "-xf", context, "-C", tmp_path, "bin"], check=True)
    (tmp_path / "Containerfile").write_text(f"{FROM_BUSYBOX}\nRUN echo $((6 * 7))x && exit 3\n")
    (tmp_path / "kimo.yaml").write_text(f"name: t{random_label(8)}\ncontext: .\n")
    result = kimo("templates", "apply", tmp_path, "--json", code=1)
    assert "42x" in result.stderr
    assert "has failed. The step build failed" in result.stderr
    assert '"state": "failed"' in result.stdout

    (tmp_path / "kimo.yaml").write_text(f"name: t{random_label(8)}\nsetup: echo prepared\n")
    result = kimo("templates", "apply", tmp_path)
    assert "prepared\n" in result.stderr
    assert result.stdout.split()[-3:-1] == ["new", "ready"]


def test_doctor_finds_nothing_wrong_but_the_tier_that_no_node_can_take(stack, kimo):
    checks = eventually(lambda: kimo.json("doctor")["checks"])
    (problem,) = [check for check in checks if check["status"] != "ok"]
    assert (problem["name"], problem["status"]) == ("tiers", "warning")
    assert problem["detail"].startswith("Tier 3 fits on no node: it needs 1000 CPU")
