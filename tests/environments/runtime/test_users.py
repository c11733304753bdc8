"""Which users a Kubernetes pod runs as, and who owns its files.

A stand-in node has one real user, so the programs that change owners are also run here directly, as root.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from environments.kinds.workspaces.reconciler import reconcile
from environments.runtime import current
from environments.runtime.features import ClusterFeatures
from environments.runtime.kubernetes import accounts, manifests, users
from environments.runtime.kubernetes.manifests import ClusterConfig
from environments.runtime.spec import Limits, Owner, PodRef, PodSpec
from environments.runtime.workloads import RuntimeUnavailable
from tests.cluster.node.images import BUSYBOX, build_busybox_root
from tests.support.api import expect
from tests.support.cluster_tests import assume
from tests.support.needs import need, on_kubernetes
from tests.support.registry import Registry, busybox_layer, layer

PASSWD = "root:x:0:0::/root:/bin/sh\nuser:x:70:71::/srv:/bin/false"
IDLE = {"command": ["sleep", "600"], "ports": []}


@pytest.fixture
def own_users(runtime):
    assume(user_namespaces=True)


@pytest.fixture
def image(stand_in, tmp_path):
    """Yield the name of an image whose USER is 70, in a registry that Kimo does not read."""
    with Registry(tmp_path, is_private=False) as registry:
        layers = [busybox_layer(), layer({"etc/passwd": PASSWD})]
        yield registry.push("app", layers, Env=["PATH=/bin"], User="user")


def spec_of(runtime, workload, role="main"):
    (pod,) = runtime.namespace.get("pods", f"-lkimo.dev/owner={workload.id},kimo.dev/role={role}")
    return pod["spec"]


def init_names(runtime, workload):
    return [each["name"] for each in spec_of(runtime, workload).get("initContainers", [])]


@on_kubernetes
def test_each_kind_runs_as_its_images_user_in_a_user_namespace(api, runtime, own_users, image):
    name = api.template(image=image, files={"note": "hello"}, **IDLE)["name"]
    kinds = ((api.environment, "active"), (api.session, "running"), (api.instance, "Running"))
    for create, state in kinds:
        workload = runtime.settle(create(template=name), state)
        assert runtime.output(workload, "whoami; id -g; cat note") == "user\n71\nhello"
        assert spec_of(runtime, workload)["hostUsers"] is False
        assert init_names(runtime, workload)[-1] == "chown"


@on_kubernetes
def test_root_needs_no_grant_and_has_dockers_capabilities(api, runtime, own_users):
    environment = runtime.settle(api.environment({"user": "root"}), "active")
    assert (
        runtime.output(environment, "id -u; grep CapEff /proc/self/status")
        == "0\nCapEff:\t00000000a80405fb\n"
    )
    assert spec_of(runtime, environment)["containers"][0]["securityContext"]["allowPrivilegeEscalation"]


@on_kubernetes
def test_only_a_workspace_that_another_user_has_had_costs_a_start_an_init_container(api, runtime, own_users):
    environment = runtime.settle(api.environment(), "active")
    assert (runtime.output(environment, "whoami"), init_names(runtime, environment)) == ("user\n", [])
    for user in (0, None):
        environment.patch(template=api.template(user=user)["name"])
        environment.do("restart")
        assert init_names(runtime, runtime.settle(environment, "active")) == ["chown"]


@on_kubernetes
def test_without_user_namespaces_the_one_user_has_an_account_in_any_image(api, runtime, image):
    with runtime.restricted():
        session = runtime.session(api, {"image": image})
    assert runtime.output(session, "whoami; id -u; id -u user") == "user1000\n1000\n70\n"
    assert "hostUsers" not in spec_of(runtime, session)


@on_kubernetes
def test_a_refusal_of_root_names_the_allow_list_and_the_cause(api, runtime):
    assume(user_namespaces=False, user_namespace_problem="The kubelet refused one")
    message = expect(api.post("templates", json={"name": "a", "user": "root"}), 400)["error"]["message"]
    assert "KIMO_ALLOWED_USERS" in message
    assert "neither a user namespace nor a sandbox (The kubelet refused one)" in message


@on_kubernetes
def test_a_start_waits_until_the_cluster_has_been_tested(api, runtime):
    assume(user_namespaces=None)
    environment = api.environment()
    with pytest.raises(RuntimeUnavailable, match="still testing"):
        reconcile(environment.id, "test")
    assert not current.workloads().list(environment.id)
    assume(user_namespaces=False)
    assert runtime.settle(environment, "active").states() == ["starting", "active"]


@on_kubernetes
def test_a_cluster_that_loses_user_namespaces_gives_all_files_to_the_one_user(
    api, runtime, own_users, busybox
):
    environment = runtime.settle(api.environment({"image": BUSYBOX, **IDLE}), "active")
    assert runtime.output(environment, "echo kept >note; id -u") == "0\n"
    assume(user_namespaces=False)
    environment.do("restart")
    assert runtime.output(runtime.settle(environment, "active"), "cat note; id -u") == "kept\n1000\n"
    chown = spec_of(runtime, environment)["initContainers"][-1]
    assert {"name": "TAKES_ALL", "value": "1"} in chown["env"]
    environment.delete()
    runtime.reconcile_until(environment, lambda: runtime.pod(environment, "remove"))
    assert spec_of(runtime, environment, "remove")["securityContext"]["runAsUser"] == 0
    assert runtime.revisions(runtime.settle(environment, "deleted")) == []


def test_a_runtime_class_takes_the_place_of_a_user_namespace():
    spec = PodSpec(ref=PodRef(Owner("session", "a", "")), image="b", command=(), limits=Limits(1, 64, 64))
    spec = users.adapt(spec, ClusterFeatures(user_namespaces=True))
    pod = manifests.pod(spec, ClusterConfig("a", "b", "c", "d", runtime_class="gvisor"))["spec"]
    assert (pod["runtimeClassName"], "hostUsers" in pod) == ("gvisor", False)
    assert "runAsUser" not in pod["securityContext"] | pod["containers"][0]["securityContext"]


@pytest.fixture
def machine():
    """Yield a folder that every user can enter, with busybox in /bin and an empty /workspace."""
    need(os.geteuid() == 0 and shutil.which("busybox"), "It needs root, and busybox")
    with tempfile.TemporaryDirectory() as name:
        (root := Path(name)).chmod(0o755)
        build_busybox_root(root)
        (root / "workspace").mkdir()
        yield root


def chown(root, owner, **variables):
    """Run the init container's script on /workspace, and return each entry's owner by its name."""
    env = dict.fromkeys(("TAKES_ALL", "IS_SHARED", "IS_NEW", "MARK"), "") | {"OWNER": owner, **variables}
    command = [root / "bin/sh", "-c", accounts.CHOWN, "sh", "workspace"]
    subprocess.run(command, env=env | {"PATH": f"{root}/bin"}, cwd=root, check=True)
    return {path.name: path.lstat().st_uid for path in (root / "workspace", *root.glob("workspace/**/*"))}


def fill(root, folder_owner, **owners):
    os.chown(root / "workspace", folder_owner, 1000)
    for name, owner in owners.items():
        (root / "workspace" / name).touch()
        os.chown(root / "workspace" / name, owner, owner)


def test_a_new_user_gets_the_files_of_the_last_but_not_a_services_or_a_links_target(machine):
    fill(machine, 1000, note=1000, database=999)
    (machine / "outside").touch(), (link := machine / "workspace/link").symlink_to(machine / "outside")
    os.lchown(link, 1000, 1000), os.chown(machine / "outside", 1000, 1000)
    (machine / "passwd").touch(), os.chown(machine / "passwd", 70, 71)
    assert chown(machine, f"{machine}/passwd") == {"workspace": 70, "note": 70, "link": 70, "database": 999}
    assert ((machine / "outside").stat().st_uid, (machine / "workspace").stat().st_gid) == (1000, 1000)
    assert set(chown(machine, "1000:1000", TAKES_ALL="1").values()) == {1000}


def test_root_takes_a_workspace_once_and_then_leaves_it_to_whom_it_has_given_it(machine):
    fill(machine, 1000, note=1000)
    assert chown(machine, "0:0", MARK="mark") == {"workspace": 0, "note": 0}
    fill(machine, 999, note=999)
    assert chown(machine, "0:0", MARK="mark") == {"workspace": 999, "note": 999}
    assert chown(machine, "1000:1000", MARK="mark") == {"workspace": 1000, "note": 1000}
    assert chown(machine, "0:0", MARK="mark") == {"workspace": 0, "note": 0}


@pytest.mark.parametrize("shell", ["/bin/sh", "bin/sh"], ids=["dynamic", "static"])
def test_the_copied_shell_adds_an_account_in_an_image_with_no_programs(machine, shell):
    bare = machine / "bare"
    (folder := bare / str(machine / "account").lstrip("/")).mkdir(parents=True)
    (machine / "account").symlink_to(folder), (bare / "etc").mkdir()
    (bare / "etc/passwd").write_text(PASSWD)
    copy = [machine / shell, "-c", accounts.COPY_SHELL, "sh", accounts.COPY_PASSWD]
    subprocess.run(copy, cwd=folder, env={"PWD": f"{machine}/account", "PATH": os.defpath}, check=True)
    run = ["busybox", "chroot", bare, f"{machine}/account/run", "/copy", "1000", "/workspace"]
    subprocess.run(
        run, env={"LD_LIBRARY_PATH": f"{machine}/account"}, executable=machine / "bin/busybox", check=True
    )
    assert (bare / "copy").read_text() == f"{PASSWD}\nuser1000:x:1000:1000::/workspace:/bin/sh\n"


def test_a_helper_writes_as_the_workspaces_owner_and_reads_the_files_of_others(machine):
    fill(machine, 70, secret=999)
    (machine / "workspace/secret").chmod(0o600)
    program = """from environments.guest.program import owners
owners.become_workspace_owner()
folder = owners.os.environ["WORKSPACE"]
open(f"{folder}/secret").close(), open(f"{folder}/new", "w").close()"""
    subprocess.run([sys.executable, "-c", program], env={"WORKSPACE": f"{machine}/workspace"}, check=True)
    assert (machine / "workspace/new").stat().st_uid == 70
