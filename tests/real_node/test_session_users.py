"""A session's other users, under a real container runtime: with its capabilities, mounts and cgroups."""

import e2b
import pytest
from e2b import Sandbox

from tests.support.api import expect
from tests.support.e2b import request_port, sdk_variables, session_of
from tests.support.waiting import eventually


def test_root_works_beside_the_default_user_and_its_files_are_restored(stack, monkeypatch):
    for name, value in sdk_variables(stack, stack.api.key).items():
        monkeypatch.setenv(name, value)
    command = "id -u >first; exec python3 -m http.server 8101"
    session = stack.session({"command": command, "tier": 2}, public=True)
    sandbox = Sandbox.connect(session.id, timeout=3000)

    def run(sandbox, script, user=None):
        return sandbox.commands.run(script, user=user, timeout=300, request_timeout=300).stdout

    eventually(lambda: request_port(stack, sandbox, 8101, "/first").text == "1000\n")
    assert run(sandbox, "whoami; grep CapPrm /proc/self/status") == f"user\nCapPrm:\t{0:016}\n"
    assert run(sandbox, "useradd -m ada && echo $(whoami) $HOME", "root") == "root /root\n"
    assert run(sandbox, "echo $(whoami) $PWD >/dev/stdout", "ada") == "ada /home/ada\n"
    assert run(sandbox, "sudo whoami") == "root\n"
    assert run(sandbox, "kill -0 $PPID || echo refused") == "refused\n"
    run(sandbox, "cd /workspace; umask 077; mkdir private; echo hush >private/key", "root")
    with pytest.raises(e2b.InvalidArgumentException, match="Permission denied"):
        sandbox.files.read("private/key")
    grow = "import time\nheld = []\nwhile True: held.append(b'x' * 2**23); time.sleep(0.02)"
    with pytest.raises(e2b.CommandExitException, match="137"):
        run(sandbox, f'exec python3 -c "{grow}"', "root")

    expect(stack.api.delete(session.path, params={"final_snapshot": True}), 200)
    session.becomes("stopped")
    copy = Sandbox.connect(stack.session(restart_of=session.id).id, timeout=3000)
    listing = "cd /workspace; stat -c '%U %a' first private/key; cat private/key"
    assert run(copy, listing, "root") == "user 644\nroot 600\nhush\n"
    stack.api.delete(session_of(stack.api, copy).path)
    eventually(lambda: not (stack.leftovers(session.id) or stack.leftovers(copy.sandbox_id)))
