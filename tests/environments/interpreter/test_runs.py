"""Runs of code, and the shared packages, with this process doing the work of Kimo's others."""

import shutil

import pytest

from environments.catalog.lifecycle import CODE_INTERPRETER, SHARED_PACKAGES
from environments.guest import bundle
from environments.interpreter import packages
from environments.interpreter.program import install
from environments.runs import queue
from environments.runtime import current
from environments.runtime.storage import GUEST_BUNDLES
from tests.support import package_index
from tests.support.needs import needs_containers
from tests.support.runtimes import row_of


def test_the_template_names_the_folder_that_the_installer_fills():
    assert f"{bundle.MOUNT.folder}/{install.FOLDER}/{install.CURRENT}/{install.SITE_HOOK}" == SHARED_PACKAGES


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "command"),
        ({"command": "true", "code": "1"}, "command"),
        ({"command": "true", "context": "a"}, "context"),
        ({"code": "1", "stdin": "x"}, "stdin"),
        ({"code": "1", "context": "../a"}, "context"),
        ({"code": "1", "language": "a b"}, "language"),
        ({"code": "x" * (2**20 + 1)}, "code"),
    ],
    ids=range(7),
)
def test_a_run_that_is_not_valid_is_refused(api, body, field):
    response = api.post(f"{api.session(template='base').path}/runs", json=body)
    assert (response.status_code, list(response.json()["error"]["fields"])) == (400, [field])


def test_the_runs_of_one_context_take_turns_and_others_pass_them(api):
    session = api.session(template=CODE_INTERPRETER)
    bodies = [{}, {"context": "Default"}, {"language": "sh"}, {"context": "a"}]
    runs = [api.create(f"{session.path}/runs", code="", **body) for body in bodies]
    assert [run["context"] for run in runs] == ["default", "default", "default-bash", "a"]
    assert list(queue.load_slots(row_of(session)).values()) == [None, queue.BLOCKED, None, None]
    api.delete(f"runs/{runs[0]['id']}").raise_for_status()
    assert list(queue.load_slots(row_of(session)).values()) == [None, None, None]


@needs_containers
def test_the_packages_are_installed_once_for_all_and_no_sandbox_can_change_them(
    runtime, api, other_org_api, settings
):
    if not runtime.store:
        pytest.skip("This test puts a wheel on the shared volume")
    runtime.session(api, template="base")  # This makes the folder of the guest's bundles.
    wheel = package_index.write_wheel(runtime.store / GUEST_BUNDLES)
    settings.INTERPRETER_PIP_OPTIONS = "--no-index --find-links /bundles"

    settings.INTERPRETER_PACKAGES = ["missing"]
    failed = runtime.settle(api.session(template=CODE_INTERPRETER), "failed", seconds=60)
    assert "No matching distribution found for missing" in failed["state_detail"]

    settings.INTERPRETER_PACKAGES = ["greet"]
    first = runtime.settle(api.session(template=CODE_INTERPRETER, offline=True), "running", seconds=60)
    use = "python3 -c 'import greet; greet.main()'"
    change = f"cd {SHARED_PACKAGES}/.. && ! echo 'print(1)' >greet.py && ! touch new"
    assert runtime.output(first, f"ls -A; {change} && {use}") == "hello from pip\n"

    wheel.unlink()
    for pod in current.workloads().list(packages.installer_pod_spec().ref.owner.id):
        current.workloads().delete(pod, force=True)
    second = runtime.session(other_org_api, template=CODE_INTERPRETER)
    assert runtime.output(second, use) == "hello from pip\n"
    shutil.rmtree(runtime.store / GUEST_BUNDLES / install.FOLDER)
