"""Root and other users in a sandbox, through the E2B SDK."""

import e2b
import pytest
from e2b import PtySize, Sandbox

from tests.cluster.node import real_users
from tests.support.api import COUNT_SLEEP_PROCESSES, expect
from tests.support.e2b import request_port, session_of
from tests.support.needs import need, needs_many_users, only_local
from tests.support.waiting import eventually

pytestmark = needs_many_users


@pytest.fixture
def sandbox(stack, agent_api):
    need(not stack.namespace or real_users.is_possible(), "A stand-in node has many users only as root")
    return Sandbox.create(
        agent_api.template(user=1000, command="id -u >first; exec tail -f /dev/null", ports=[])["name"]
    )


def output(sandbox, command, user=None, **options):
    return sandbox.commands.run(command, user=user, **options).stdout


def test_each_user_has_its_own_home_files_and_rights(sandbox):
    files, who = sandbox.files, 'echo "$(whoami) $HOME $PWD" >/dev/stdout'
    assert eventually(lambda: files.exists("first") and files.read("first")) == "1000\n"
    assert [output(sandbox, who, user) for user in (None, "user", "root", "nobody")] == [
        *["user /home/user /home/user\n"] * 2,
        "root /root /root\n",
        "nobody /nonexistent /\n",
    ]
    terminal, screen = sandbox.pty.create(PtySize(rows=24, cols=80), user="nobody"), []
    sandbox.pty.send_stdin(terminal.pid, b"stat -c 'by %U' $(tty); exit\n")
    terminal.wait(on_pty=screen.append)
    assert b"by nobody" in b"".join(screen)
    for call in (sandbox.commands.run, files.read, files.list, files.remove):
        with pytest.raises(e2b.InvalidArgumentException, match="no user 'ghost'"):
            call("x", user="ghost")

    assert files.write("deep/secret", "hush", user="root").path == "/root/deep/secret"
    output(sandbox, "chmod 700 deep", "root")
    watch = files.watch_dir("~/deep", user="root")
    files.make_dir("deep/made", user="root"), files.rename("deep/secret", "deep/moved", user="root")
    assert [(each.name, each.owner) for each in files.list("deep", user="root")] == [
        ("made", "root"),
        ("moved", "root"),
    ]
    assert eventually(watch.get_new_events)[0].name == "made"
    files.write("shared", "mine")
    assert files.get_info("shared").owner == "user"
    files.write("/home/user/shared", "taken", user="root")
    assert (files.read("shared"), files.get_info("shared").owner) == ("taken", "root")

    # What the default user leaves behind gives it nothing of root's, though the guest is root.
    output(sandbox, "ln -s /root/deep/moved lure; mkdir -p .local/bin; ln -s /bin/false .local/bin/id")
    assert output(sandbox, "id -u", "root") == "0\n"
    guest = output(sandbox, "echo $PPID").strip()
    for refused in (
        lambda: files.read("lure"),
        lambda: files.write("lure", "planted"),
        lambda: files.read(f"/proc/{guest}/environ"),
        lambda: files.remove("/root/deep"),
        lambda: files.watch_dir("/root/deep"),
        lambda: output(sandbox, "true", cwd="/root/deep/made"),
    ):
        with pytest.raises(e2b.InvalidArgumentException, match=r"Permission denied|not permitted"):
            refused()
    attempts = (
        "'kill -0 $PPID' 'cat /proc/$PPID/environ' 'mv /etc /etc2' 'mv /kimo /kimo2' 'touch /etc/passwd'"
    )
    assert output(sandbox, f'for each in {attempts}; do ! eval "$each" || echo "$each"; done') == ""
    assert output(sandbox, "grep -E 'Cap(Prm|Amb)' /proc/self/status").split()[1::2] == ["0" * 16] * 2
    assert files.read("deep/moved", user="root") == "hush"
    files.remove("deep", user="root")
    assert not files.exists("deep", user="root")


@only_local
def test_the_default_image_has_sudo_unless_its_template_names_a_user(agent_api, sandbox):
    assert output(sandbox, "ls /usr/local/bin /usr/local/libexec || true") == "/usr/local/bin:\n"
    plain = Sandbox.create(agent_api.create("templates", name="plain")["name"])
    script = """echo text | sudo -n tee /etc/note; stat -c %U /etc/note
        sudo -E A=b sh -c 'echo $A $HOME $SUDO_USER'; sudo -Hu nobody id -u; sudo --user=user -- id -u
        sudo -i pwd; echo whoami | sudo -s; sudo -v; sudo sh -c 'exit 3' || echo $?
        sudo -u ghost id 2>&1; sudo -Z id 2>&1 | grep -c 'no option -Z'"""
    assert output(plain, script).splitlines() == [
        *("text", "root", "b /root user", "65534", "1000", "/root", "root", "3"),
        *("sudo: unknown user ghost", "1"),
    ]
    with pytest.raises(e2b.CommandExitException, match="Permission denied"):
        output(plain, "sudo id", "nobody")
    with pytest.raises(e2b.TimeoutException):
        output(plain, "sudo setsid -f sleep 100; sudo sleep 100", timeout=0.5)
    eventually(lambda: output(plain, COUNT_SLEEP_PROCESSES) == "0\n")


def test_roots_processes_and_files_are_served_stopped_saved_and_removed(stack, agent_api, sandbox):
    for port, user in ((8101, "root"), (8102, None)):
        serve = f"python3 -S -m http.server {port}"
        sandbox.commands.run(serve, user=user, cwd="/home/user", background=True, timeout=0)
        eventually(lambda port=port: request_port(stack, sandbox, port, "/first").text == "1000\n")
    for user in ("root", None):  # The daemon can be traced back only by its variables.
        with pytest.raises(e2b.TimeoutException):
            output(sandbox, "setsid -f sleep 100; sleep 100", user, timeout=0.5)
    eventually(lambda: output(sandbox, COUNT_SLEEP_PROCESSES) == "0\n")

    sandbox.files.write("/home/user/private/key", "hush", user="root", metadata={"kind": "key"})
    sandbox.files.write("mine", "text", metadata={"kind": "note"})
    script = "chmod 700 private; chmod 600 private/key; ln -s key private/link; : >tool; chmod 4755 tool"
    output(sandbox, f"{script}; : >theirs; chown nobody theirs", "root", cwd="/home/user")
    count_stops = "trap 'echo continued' CONT; echo ready; while :; do sleep 0.1; done"
    looping = sandbox.commands.run(f"({count_stops}) >/tmp/loop", user="root", background=True)
    eventually(lambda: sandbox.files.exists("/tmp/loop") and sandbox.files.read("/tmp/loop") == "ready\n")
    session = session_of(agent_api, sandbox)
    session.do("pause?wait"), session.do("resume?wait")
    eventually(lambda: "continued" in sandbox.files.read("/tmp/loop"))
    assert sandbox.commands.kill(looping.pid)

    by_guest = sandbox.create_snapshot().snapshot_id
    expect(agent_api.delete(session.path, params={"final_snapshot": True}), 200)
    by_helper = session.becomes("stopped")["final_snapshot_id"]
    eventually(lambda: not stack.leftovers(session.id))
    for snapshot_id in (by_guest, by_helper):
        copy = Sandbox.create(snapshot_id)
        listing = "stat -c '%n %U %a' mine theirs tool private private/*; cat private/key"
        assert output(copy, listing, "root", cwd="/home/user").replace(" 2700", " 700").splitlines() == [
            *("mine user 644", "theirs nobody 644", "tool root 755"),
            *("private root 700", "private/key root 600", "private/link root 777", "hush"),
        ]
        assert copy.files.get_info("mine").metadata == {"kind": "note"}
        assert copy.files.get_info("/home/user/private/key", user="root").metadata == {"kind": "key"}
        copy.kill()
        eventually(lambda copy=copy: not stack.leftovers(copy.sandbox_id))
