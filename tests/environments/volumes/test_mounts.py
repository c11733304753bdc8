"""Which paths a volume can be mounted at, and that a file server and a session never have it together."""

from unittest.mock import patch

from msgspec.structs import replace

from environments.kinds.sandboxes.pods import session_spec
from environments.runtime import current
from environments.runtime.kubernetes import manifests
from environments.runtime.kubernetes.manifests import ClusterConfig
from environments.volumes import file_server
from environments.volumes.models import Volume
from tests.support.api import expect
from tests.support.needs import on_local
from tests.support.runtimes import reconcile, row_of
from tests.support.waiting import eventually, later

REFUSED_PATHS = {
    "absolute path": [["data"], ["/"], ["/a/"], ["//a"], ["/a/../kimo"], ["/a/./b"], ["/a:b"], [""]],
    "printable": [["/a\nb"], ["/" + "é" * 128]],
    "needs for itself": [["/kimo"], ["/kimo/guest/a"], ["/proc"], ["/dev/shm"], ["/etc"], ["/usr/lib/a"]],
    "hide the workspace": [["/workspace"], ["/home/user"], ["/home"]],
    "overlap": [["/a", "/a/b"], ["/workspace/a/b", "/home/user/a"], ["/volume/a"]],
    "taken by `volume_id`": [["/volume"]],
    "8 mounts": [[f"/mnt/{number}" for number in range(8)]],
}


@on_local
def test_a_session_gets_all_of_its_volumes_or_none(api, runtime):
    first, second = api.volume(name="first"), api.volume(name="second")
    Volume.objects.update(state="available")
    body = {"template": api.create("templates", name="plain")["name"], "volume_id": "first"}
    for problem, cases in REFUSED_PATHS.items():
        for paths in cases:
            answer = api.post("sessions", json=body | {"volume_mounts": dict.fromkeys(paths, "second")})
            assert problem in expect(answer, 400)["error"]["fields"]["volume_mounts"][0], paths
    unknown = api.post("sessions", json=body | {"volume_mounts": {"/a": "third"}})
    assert "no volume 'third'" in expect(unknown, 400)["error"]["message"]

    low, high = sorted([first, second], key=lambda each: each.id)
    holder = api.session(template="plain", volume_mounts={"/kimono": high["name"], "/kimono2": high.id})
    assert holder["volume_mounts"] == {"/kimono": high.id, "/kimono2": high.id}
    taken = api.post("sessions", json={"template": "plain", "volume_mounts": {"/a": low.id, "/b": high.id}})
    assert holder.id in expect(taken, 409)["error"]["message"]
    assert (low["state"], api.all("sessions", volume_id=low.id)) == ("available", [])


@on_local
def test_kimos_own_containers_never_mount_a_volume_at_a_users_path(api, runtime):
    volume = api.volume()
    Volume.objects.update(state="available")
    session = api.session(volume_mounts={"/mnt/tools": volume.id, "/home/user/a/b": volume.id})
    spec = replace(session_spec(row_of(session)), needs_chown=True)
    pod = manifests.pod(spec, ClusterConfig("test", "test", "shared", "busybox"))["spec"]

    def mount_points(containers):
        mounts = (mount for each in containers for mount in each.get("volumeMounts", ()))
        return {mount["mountPath"] for mount in mounts if mount["name"] == volume.id}

    (own,) = mount_points(pod["initContainers"])
    assert own.startswith("/kimo/")
    assert mount_points(pod["containers"]) == {own, "/mnt/tools", "/home/user/a/b", "/workspace/a/b"}


def test_a_file_server_goes_when_idle_and_never_runs_beside_a_session(api, runtime):
    volume = runtime.settle(api.volume(), "available")

    def start_file_server():
        row_of(volume).request_file_server()
        runtime.reconcile_until(volume, lambda: row_of(volume).file_server)
        return row_of(volume)

    start_file_server()
    with later(16):
        runtime.settle(volume, "available")
    assert (runtime.leftovers(volume.id), row_of(volume).file_server) == ([], None)

    Volume.objects.update(files_wanted_until=None)
    stale_row = start_file_server()
    session = api.session(volume_mounts={"/mnt/data": volume.id})
    with patch.object(type(current.workloads()), "delete"):  # As if it were still finishing an upload.
        runtime.reconcile_until(session, lambda: runtime.pod(session).gated)
        reconcile(session), reconcile(session)
        assert runtime.pod(session).gated
    runtime.settle(session, "running")
    assert not runtime.pod(volume, "files")

    file_server.sync(stale_row, [])  # A reconcile that read the row before the session was created.
    late = eventually(lambda: (pod := runtime.pod(volume, "files")).gated and pod)
    file_server.sync(stale_row, [late])
    assert runtime.pod(volume, "files").gated
    runtime.settle(volume, "attached")
    assert runtime.leftovers(volume.id) == []
