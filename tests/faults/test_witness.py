import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.faults.invariants import Invariants
from tests.faults.load import RUN
from tests.faults.witness import Witness
from tests.support import bubblewrap
from tests.support.needs import needs_containers
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")


def test_it_sees_a_run_that_is_started_twice(tmp_path):
    with Witness() as witness:
        command = ["sh", "-c", RUN.format(alarm=witness.alarm, token="twice", seconds=0)]
        subprocess.run(command, cwd=tmp_path, check=True)
        assert not witness.repeated_runs
        with subprocess.Popen(command, cwd=tmp_path) as again:
            assert eventually(lambda: witness.repeated_runs) == {"twice"}
            again.kill()


@needs_containers
def test_it_sees_two_pods_on_one_volume(tmp_path):
    (volume := tmp_path / f"vol-{'v' * 20}").mkdir()

    def pod(letter):
        sandbox = [bubblewrap.path(), "--dev-bind", "/", "/", "--bind", volume, volume]
        environ = {"HOSTNAME": f"ses-{letter * 20}"}
        return subprocess.Popen(
            [*sandbox, "sh", "-c", "read _", witness.mark], stdin=subprocess.PIPE, env=environ
        )

    with Witness() as witness, pod("a"), pod("b"):
        state = SimpleNamespace(witness=witness, owner_of=lambda life: life.pod)
        (breach,) = eventually(lambda: list(Invariants.volumes_have_one_user(state)))
    assert breach.endswith(f"both had {volume.name}")
