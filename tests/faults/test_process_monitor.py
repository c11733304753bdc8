import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.faults.invariants import Invariants
from tests.faults.load import RUN_ONCE_SCRIPT
from tests.faults.process_monitor import ProcessMonitor
from tests.support import bubblewrap
from tests.support.needs import needs_containers
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The monitor reads /proc")


def test_the_monitor_detects_a_run_that_is_started_twice(tmp_path):
    with ProcessMonitor() as monitor:
        command = ["sh", "-c", RUN_ONCE_SCRIPT.format(alarm=monitor.alarm, token="twice", seconds=0)]
        subprocess.run(command, cwd=tmp_path, check=True)
        assert not monitor.repeated_runs
        with subprocess.Popen(command, cwd=tmp_path) as again:
            assert eventually(lambda: monitor.repeated_runs) == {"twice"}
            again.kill()


@needs_containers
def test_the_monitor_detects_two_pods_on_one_volume(tmp_path):
    (volume := tmp_path / f"vol-{'v' * 20}").mkdir()

    def pod(letter):
        sandbox = [bubblewrap.path(), "--dev-bind", "/", "/", "--bind", volume, volume]
        environ = {"HOSTNAME": f"ses-{letter * 20}"}
        return subprocess.Popen(
            [*sandbox, "sh", "-c", "read _", monitor.mark], stdin=subprocess.PIPE, env=environ
        )

    with ProcessMonitor() as monitor, pod("a"), pod("b"):
        state = SimpleNamespace(monitor=monitor, owner_of=lambda record: record.pod)
        (violation,) = eventually(lambda: list(Invariants.volumes_have_one_user(state)))
    assert violation.endswith(f"both had {volume.name}")
