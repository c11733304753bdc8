import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from django.conf import settings
from django.db import connection

from environments.runtime import current
from kimo.core import redis
from kimo.core.child_processes import die_with_parent
from kimo.core.models import Installation, installation_label
from tests.support.waiting import ROOT, eventually

MORE_STEPS_THAN_A_START_HAS = 28


@pytest.mark.slow
def test_a_start_killed_at_any_step_ends_active_with_one_pod(api, runtime):
    Installation.objects.get_or_create(pk=1, defaults={"label": installation_label()})
    database = settings.HOME.database_url.removesuffix("kimo") + connection.settings_dict["NAME"]
    env = (
        os.environ
        | runtime.environ
        | {"KIMO_DATABASE_URL": database, "DJANGO_SETTINGS_MODULE": "kimo.settings"}
    )
    crashing_command = [
        sys.executable,
        "-m",
        "tests.support.crash_at_each_step",
        api.template()["name"],
        str(MORE_STEPS_THAN_A_START_HAS),
    ]
    codes = list(map(int, subprocess.check_output(crashing_command, env=env, cwd=ROOT).split()))
    assert codes.count(-signal.SIGKILL) > 12
    assert set(codes) == {-signal.SIGKILL, 0}, "Some start got through every step"
    redis.client().delete("celery")

    with ExitStack() as running:
        for name in ("worker", "beat", "watcher"):
            command = [sys.executable, "-m", "kimo", "serve", name]
            process = subprocess.Popen(command, env=env, preexec_fn=die_with_parent(signal.SIGKILL))
            running.enter_context(process), running.callback(process.terminate)

        def assert_all_active():
            environments, pods = api.all("environments"), current.workloads().list()
            assert {each["status"] for each in environments} == {"active"}
            assert sorted(pod.ref.owner.id for pod in pods) == sorted(each["id"] for each in environments)
            return environments

        for environment in eventually(assert_all_active, 90):
            assert [change["to"] for change in api.all(f"environments/{environment['id']}/trace")] == [
                *("starting", "active")
            ]
