"""Ordinary images, with root and several users in a user namespace, and private ones."""

import pytest

from tests.cluster.real_node import HOST, SERVERS_IMAGE
from tests.real_node.pods import pod_of
from tests.support.api import expect
from tests.support.registry import LOGIN, Registry, busybox_layer, layer
from tests.support.waiting import eventually
from tests.support.workspace_files import final_snapshot_files, final_snapshot_of

DEBIAN = "docker.io/library/python:3.13-slim"
NGINX = {"image": SERVERS_IMAGE, "ports": [{"name": "web", "port": 80}]}
USERS_OF_NGINX = "for each in $(grep -l '^Name:.nginx' /proc/*/status); do stat -c %U $each; done | sort -u"
# 4128 is MS_REMOUNT | MS_BIND, without MS_RDONLY.
REMOUNT_BUNDLE = """import ctypes, errno
ctypes.CDLL(None, use_errno=True).mount(None, b"/kimo/guest", None, 4128, None)
print(errno.errorcode.get(ctypes.get_errno()))
"""


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    """Yield a registry that needs a login, at the one address that the node may pull from besides its own."""
    private = Registry(tmp_path_factory.mktemp("registry"))
    private.host = f"{HOST}:5001"
    with private:
        yield private


def test_nginx_starts_as_root_on_port_80_and_serves_as_another_user(stack):
    template = stack.api.create("templates", name="nginx", **NGINX)["name"]
    for make, state in ((stack.api.instance, "Running"), (stack.environment, "active")):
        workload = make(template=template).becomes(state)
        assert "Welcome to nginx" in stack.request(workload).text
        assert workload.start(USERS_OF_NGINX).becomes("succeeded")["stdout"] == "root\nwww-data\n"
        workload.delete()
        eventually(lambda workload=workload: not stack.leftovers(workload.id))


def test_root_is_not_the_nodes_and_adds_a_user_who_becomes_root_by_setuid(stack):
    session = stack.session({"image": DEBIAN})
    assert pod_of(stack, session)["spec"]["hostUsers"] is False
    inside, outside, _ = session.output("cat /proc/self/uid_map").split()
    assert (inside, int(outside) >= 2**16) == ("0", True)
    add_user = "useradd -m ada && echo 'ada ALL=NOPASSWD: ALL' >/etc/sudoers.d/ada"
    assert session.output(f"{add_user} && su ada -c 'whoami; sudo whoami'") == "ada\nroot\n"
    assert session.output(["python3", "-c", REMOUNT_BUNDLE]) == "EPERM\n"
    assert "Read-only file system" in session.run("touch /kimo/guest/planted")["stderr"]

    session.output("mkdir -m 700 private && echo hers >private/file && chown -R ada private")
    expect(stack.api.delete(session.path, params={"final_snapshot": True}), 200)
    final_snapshot_of(session.becomes("stopped")).becomes("ready")
    assert final_snapshot_files(session) == {"private/file": b"hers\n"}
    eventually(lambda: not stack.leftovers(session.id))


def test_another_users_private_files_survive_sleep(stack):
    environment = stack.environment({"image": DEBIAN}).becomes("active")
    environment.output("mkdir -m 700 data && echo rows >data/table && chown -R 999:999 data")
    environment.do("suspend")
    eventually(lambda: not environment.pods())
    eventually(lambda: stack.api.put(environment.file("note"), content="asleep").is_success)
    script = "stat -c '%u %a' data; cat data/table note"
    assert environment.start(script).becomes("succeeded")["stdout"] == "999 2700\nrows\nasleep"
    environment.delete()
    eventually(lambda: not stack.leftovers(environment.id))


@pytest.mark.parametrize("repository", ["listed/db", "unlisted/db"])
def test_an_images_volume_begins_with_its_files_and_survives_sleep(stack, registry, repository):
    layers = [busybox_layer(), layer({"data/rows": "given\n"})]
    image = registry.push(repository, layers, Env=["PATH=/bin"], Volumes={"/data": {}})
    definition = {"image": image, "registry_auth": LOGIN, "command": ["sleep", "9999"], "ports": []}
    version = stack.api.version(**definition, boot_check=False).becomes("ready")
    environment = stack.environment(template=version["name"]).becomes("active")
    environment.output("echo written >>/data/rows && chown -R 999 /data && chmod 700 /data")
    environment.do("suspend")
    eventually(lambda: not environment.pods())
    environment.do("wake")
    script = "stat -c %u /data /data/rows; cat /data/rows"
    assert environment.becomes("active").output(script) == "999\n999\ngiven\nwritten\n"
    environment.delete()
    eventually(lambda: not stack.leftovers(environment.id))


def test_an_images_own_user_owns_the_templates_files_and_any_user_has_a_name(stack, registry):
    accounts = layer({"etc/passwd": "root:x:0:0::/:/bin/sh\napp:x:1234:1234::/:/bin/sh\n"})
    image = registry.push("app", [busybox_layer(), accounts], Env=["PATH=/bin"], User="app")
    definition = {"image": image, "registry_auth": LOGIN, "files": {"given": "first"}}
    session = stack.session(definition)
    expect(stack.api.put(session.file("put"), content=""), 200)
    assert session.output("whoami; echo second >>given; stat -c %U given put") == "app\napp\napp\n"
    session.delete()
    assert stack.session(definition | {"user": 4321}).output("whoami; id -u") == "user\n4321\n"


def test_a_private_image_that_the_node_has_runs_only_with_a_login(stack, registry):
    definition = {"image": registry.image}
    assert stack.session(definition | {"registry_auth": LOGIN}).output("echo pulled") == "pulled\n"
    stranger = stack.api.session(definition).becomes("failed")
    assert "cannot be pulled" in stranger["state_detail"]
