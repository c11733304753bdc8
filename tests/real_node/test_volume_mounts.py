"""A volume's file server, and a mount in the workspace, where a container runtime makes the mount points."""

from tests.support.api import expect
from tests.support.waiting import eventually
from tests.support.workspace_files import snapshot_files


def test_a_volume_goes_from_its_file_server_to_a_folder_of_the_workspace_and_back(stack):
    volume = stack.api.volume().becomes("available")
    eventually(lambda: stack.api.put(f"{volume.path}/files/folder/a", content="put\n").status_code == 200)

    session = stack.session(volume_mounts={"/home/user/in/data": volume.id})
    session.output("echo ran >>/home/user/in/data/folder/a; echo own >in/beside")
    assert snapshot_files(session.snapshot().becomes("ready")) == {"in/beside": b"own\n"}
    expect(stack.api.post(f"{session.path}:pause?wait"), 200)
    assert stack.api.get(f"{volume.path}/files/folder/a").text == "put\nran\n"

    session.delete()
    eventually(lambda: not stack.leftovers(session.id))
    eventually(lambda: stack.api.get(f"{volume.path}/files/folder/a").text == "put\nran\n")
    eventually(lambda: not stack.leftovers(volume.id))
