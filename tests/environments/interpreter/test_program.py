"""The interpreter's program, run as the guest would run it, but with this Python and in no pod."""

import json
import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest

from environments.interpreter import calls, decoding
from environments.interpreter.program import frames
from tests.support.waiting import eventually


class Program:
    def __init__(self, workspace):
        self.workspace, self.python = workspace, sys.executable
        self.env = {"WORKSPACE": str(workspace), "HOME": str(workspace), "PATH": os.defpath}

    def start(self, call, code="", **arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen([self.python, *calls.ARGV[1:]], env=self.env, **pipes)
        process.stdin.write(calls.encode(call, code, **arguments))
        process.stdin.close()
        process.stdin = None
        return process

    def call(self, call, **arguments):
        return json.loads(self.start(call, **arguments).communicate()[0])

    def start_cell(self, code, context="default", language="", cwd="", env=None):
        context, language = calls.choose_context(context, language)
        return self.start(
            "run", code, context=context, language=language, cwd=cwd, env=env or {}, packages=[]
        )

    def run(self, code, **options):
        process = self.start_cell(code, **options)
        stdout, stderr = process.communicate()
        cell = Cell(stdout, stderr)
        assert process.returncode == bool(cell.exception), stderr
        return cell

    def abandon(self, code, **options):
        """Kill a cell's client once the cell has made the file `started`, as a timeout does."""
        with self.start_cell(code, **options) as process:
            eventually((started := self.workspace / "started").exists)
            process.kill()
        started.unlink()

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [
            each for each in found if (each.info["environ"] or {}).get("WORKSPACE") == str(self.workspace)
        ]


class Cell:
    def __init__(self, stdout, stderr):
        output = decoding.read_frames(stdout)
        self.stdout, self.stderr = output.stdout.decode(), stderr.decode()
        self.exception, self.is_capped = output.exception, output.is_capped
        self.results = [each.data for each in decoding.ResultReader().feed(bytes(output.results))]
        self.text = self.results[-1].get("text/plain") if self.results else None


@pytest.fixture
def program(tmp_path):
    yield (program := Program(tmp_path))
    home = Path(program.run("echo $KIMO_PROCESS", language="bash").stdout).parent
    for context in program.call("list")["contexts"]:
        program.call("remove", context=context["name"])
    eventually(lambda: not program.processes())
    assert home.name.startswith(".kimo-")
    shutil.rmtree(home)


def test_a_python_kernel_through_odd_output_an_interrupt_and_its_death(program):
    cell = program.run(
        "import os; kept = 1; os.system('echo $A; echo err >&2'); [float('nan')]", env={"A": "'"}
    )
    assert (cell.stdout, cell.stderr, cell.results[0]["application/json"]) == ("'\n", "err\n", [None])
    assert program.run("os.getenv('A', 'unset')").text == "'unset'"
    assert program.run("raise ValueError('\\0\\ud800')").exception["value"] == "\ufffd?"
    assert program.run("input()").exception["name"] == "StdinNotImplementedError"

    huge = f"display({{'text/plain': 'small', 'text/html': 'x' * {frames.MAX_RESULTS_BYTES}}}, raw=True)"
    cell = program.run(f"print('x' * {frames.MAX_STDOUT_BYTES}); {huge}; 1 / 0")
    assert (len(cell.stdout), cell.is_capped) == (frames.MAX_STDOUT_BYTES, True)
    assert (cell.results, cell.exception["name"]) == ([{"text/plain": "small"}], "ZeroDivisionError")

    program.abandon("import time; open('started', 'w'); time.sleep(600)", env={"A": "secret"})
    assert program.run("kept, os.getenv('A')").text == "(1, None)"

    assert "exited with code 3" in program.run("os._exit(3)").exception["value"]
    assert program.run("kept").exception["name"] == "NameError"
    assert list(program.workspace.iterdir()) == []


def test_bash_keeps_its_state_through_interrupts_and_says_when_it_is_lost(program):
    def bash(code, **options):
        return program.run(code, language="bash", **options)

    cell = bash(
        'x=1; nap() { touch ~/started; sleep 600; }; cd /; echo "$A" >&2; (exit 3)', env={"A": "a\n'!!"}
    )
    assert (cell.stderr, cell.exception["value"]) == ("a\n'!!\n", "The last command exited with code 3.")
    program.abandon("nap; x=2", language="bash", env={"A": "secret"})
    program.abandon("touch ~/started; while :; do :; done", language="bash")
    assert bash("cat; echo $x $PWD $A").stdout == "1 /\n"

    (server,) = (each for each in program.processes() if "server.main()" in " ".join(each.cmdline()))
    server.send_signal(signal.SIGKILL)
    eventually(lambda: server not in program.processes())
    cell = bash("echo $x")
    assert (cell.stdout, "variables are lost" in cell.stderr) == ("\n", True)
    assert bash("exit 4").exception["name"] == frames.DIED


def test_a_context_keeps_its_language_and_its_folder(program):
    (program.workspace / "data").mkdir()
    assert (
        program.run("pwd", context="a", language="bash", cwd="data").stdout == f"{program.workspace}/data\n"
    )
    assert program.run("basename $PWD", context="a").stdout == "data\n"
    assert "runs bash" in program.run("", context="a", language="python").exception["value"]
    assert "has started in" in program.run("", context="a", cwd="/").exception["value"]
    assert "no folder" in program.run("", context="b", cwd="nowhere").exception["value"]
    assert program.call("restart", context="b")["is_unknown"]

    with program.start_cell("touch ../started; sleep 600", context="a") as running:
        eventually((program.workspace / "started").exists)
        program.call("restart", context="a")
        assert Cell(*running.communicate()).exception["name"] == frames.DIED
    eventually(lambda: not program.processes())
    assert program.call("list")["contexts"][-1]["name"] == "a"


def test_an_image_that_lacks_a_kernel_is_told_what_to_install(program, tmp_path_factory):
    assert "no Jupyter kernel for cobol" in program.run("", language="cobol").exception["value"]
    venv.create(folder := tmp_path_factory.mktemp("bare"), symlinks=True)  # It has no pip.
    program.python = folder / "bin/python"
    exception = program.run("1").exception
    assert exception["name"] == frames.UNAVAILABLE
    assert exception["value"].endswith("pip install 'ipykernel<8'")
