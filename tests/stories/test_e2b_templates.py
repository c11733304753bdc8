"""End-to-end tests of the E2B SDK's `Template` builder."""

import re
import shutil
import subprocess
from pathlib import Path

import e2b
import pytest
from e2b import Sandbox, Template

from tests.support.build_services import require_build_services
from tests.support.needs import needs_containers, needs_many_users
from tests.support.registry import busybox_layer, entry, layer

ODD_TEXT = "a 'b' \"c\" `id` $(id) \\\nRUN false <<EOF ü"


@pytest.fixture
def api(agent_api):
    return agent_api


@pytest.fixture
def project(tmp_path):
    """Return a folder for builds to copy from."""
    (tmp_path / "site/deep").mkdir(parents=True)
    for path in ("site/index.html", "site/deep/.hidden", "it's $odd.txt", "one.cfg", "two.cfg"):
        (tmp_path / path).write_text(path)
    (tmp_path / "site/link").symlink_to("index.html")
    return tmp_path


@pytest.fixture(scope="session")
def private_image(build_services):
    """Return an image with only busybox and bash, in a registry that needs a login."""
    bash = shutil.which("bash")
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", bash], text=True))
    files = {"bin/bash": bash, **{path[1:]: path for path in libraries}}
    programs = layer(*(entry(name, Path(path).read_bytes(), mode=0o755) for name, path in files.items()))
    registry = require_build_services(build_services).private_registry
    return registry.push("with-bash", [busybox_layer(), programs], Env=["PATH=/bin", "FROM_IMAGE=yes"])


def output(sandbox, command):
    return sandbox.commands.run(command).stdout.rstrip("\n")


@needs_containers
@needs_many_users
def test_a_template_is_built_on_a_private_image_and_its_sandboxes_keep_their_work(
    api, build_services, private_image, project
):
    template = (
        Template(file_context_path=project)
        .from_image(private_image, **build_services.login)
        .set_envs({"TEXT": ODD_TEXT, "BOTH": "$FROM_IMAGE and ${TEXT}"})
        .copy("it's $odd.txt", "notes/")
        .set_workdir("/opt/app/web")
        .copy("site", "public")
        .copy("*.cfg", "/etc/app", user="root", mode=0o600)
        .run_cmd('printf %s "$BOTH" >../built && echo said in the build')
        .set_start_cmd(
            'sleep 1; httpd -p 8000 -h public; printf %s "$TEXT" >/tmp/text', e2b.wait_for_port(8000)
        )
    )
    lines = []
    Template.build(template, "my_app", on_build_logs=lambda each: lines.append(each.message))
    assert "said in the build" in lines
    assert not [line for line in lines if "`id`" in line or build_services.login["password"] in line]

    sandbox = Sandbox.create("my_app")
    assert output(sandbox, "wget -qO- 127.0.0.1:8000/link") == "site/index.html"
    assert output(sandbox, "pwd; echo ~ ${TEXT-unset}; cat public/deep/.hidden").splitlines() == [
        *("/opt/app/web", "/home/user unset", "site/deep/.hidden")
    ]
    assert output(sandbox, "cat ../built") == f"yes and {ODD_TEXT}"
    assert sandbox.files.read("/tmp/text") == ODD_TEXT
    assert sandbox.files.read("notes/it's $odd.txt") == "it's $odd.txt"
    assert output(sandbox, "id -un; stat -c '%a %n' /etc/app/*; ls -d /.kimo* 2>/dev/null || true") == (
        "user\n600 /etc/app/one.cfg\n600 /etc/app/two.cfg"
    )

    output(sandbox, "echo one >work; echo two >~/work; rm public/link")
    copy = Sandbox.create(sandbox.create_snapshot().snapshot_id)
    assert output(copy, "cat work /home/user/work; ls public") == "one\ntwo\ndeep\nindex.html"
    copy.kill(), sandbox.kill()

    child = (
        Template().from_template("my_app").run_cmd('cat ../built; echo "in $PWD"').run_cmd("echo no; exit 3")
    )
    with pytest.raises(e2b.BuildException, match="Step 2 has failed: RUN echo no; exit 3") as failure:
        Template.build(child, "child", on_build_logs=lambda each: lines.append(each.message))
    assert "\nno\n" in str(failure.value)
    assert any(line.endswith("üin /opt/app/web") for line in lines)


@needs_containers
def test_a_template_on_the_default_image_needs_no_registry(stack, api, project):
    template = Template(file_context_path=project).from_base_image().copy("site/*", "site")
    if not stack.namespace:  # Only a local pod reaches the package index, and may write to /.
        template = template.pip_install("greet").set_workdir("/app").run_cmd("greet >said")
    first = Template.build(template.set_workdir("~/site"), "tools", tags=["default", "v1"])
    assert Template.build_in_background(template, "tools:same").build_id != first.build_id
    assert len(api.all("templates", name="tools")) == 1

    child = Template().from_template("tools:v1").run_cmd("echo more >>index.html; echo kept >/tmp/file")
    Template.build(child.set_start_cmd("touch /tmp/up", e2b.wait_for_file("/tmp/up")), "tools:v2")
    with Sandbox.create("tools:v2") as sandbox:
        assert sandbox.files.read("/tmp/file") == "kept\n"
        assert output(sandbox, "ls /tmp/up; pwd; cat link") == "/tmp/up\n/home/user/site\nsite/index.htmlmore"
        if not stack.namespace:
            assert output(sandbox, "greet; cat /app/said") == "hello from pip\nhello from pip"
    with Sandbox.create("tools") as sandbox:
        assert output(sandbox, "cat link") == "site/index.html"

    with pytest.raises(e2b.BuildException, match=r"(?s)Step 1 has failed: COPY.*start from an image"):
        Template.build(
            Template(file_context_path=project).from_base_image().copy("one.cfg", "/usr/bin/"), "bad"
        )
    with pytest.raises(e2b.BuildException, match=r"(?s)it broke.*The start command exited with code 7"):
        Template.build(Template().from_base_image().set_start_cmd("echo it broke; exit 7", "false"), "bad")
    assert (Template.exists("tools"), Template.exists("bad")) == (True, False)
