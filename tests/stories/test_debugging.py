"""An organiser finds the workload that is under load, and looks inside it."""

from tests.support.cli import Cli
from tests.support.needs import needs_containers
from tests.support.waiting import eventually

MIB = 2**20
# It holds 40 MiB of memory and 30 MiB of disk, and is busy for a minute at most.
LOAD = """import time
held = bytearray(b"x") * 40 * 2**20
open("big", "wb").write(memoryview(held)[: 30 * 2**20])
end = time.time() + 60
while time.time() < end: sum(range(200_000)); time.sleep(0.005)
"""
LOADED = {"command": ["python3", "-S", "load.py"], "files": {"load.py": LOAD}, "ports": []}


@needs_containers
def test_each_kind_shows_its_load_and_an_instance_is_entered_by_name(stack, tmp_path):
    api, kimo = stack.api, Cli(stack.api.origin, stack.api.key)
    template = api.template(**LOADED)["name"]
    workloads = [make(template=template) for make in (api.instance, api.session, api.environment)]
    name = workloads[0].becomes("Running")["name"]

    (tmp_path / "note").write_text("From the organiser")
    kimo("cp", tmp_path / "note", f"{name}:")
    result = kimo.json("exec", name, 'cat note; echo " $FLAG"', stdin="")
    assert result["stdout"] == f"From the organiser {workloads[0]['flag']}\n"

    def shows_load():
        latest = {each["id"]: each["latest"] for each in kimo.json("top")}
        for sample in (latest[each.id] for each in workloads):
            assert 0.02 < sample["cpu"] < 2, latest
            assert 40 * MIB < sample["memory_bytes"] < 150 * MIB, latest
            assert 30 * MIB <= sample["disk_bytes"] < 100 * MIB, latest
        return True

    eventually(shows_load, 45)
