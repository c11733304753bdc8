"""The image that deploy/Containerfile builds."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import httpx
import psutil
import pytest
from django.conf import settings

from kimo.core.child_processes import die_with_parent
from kimo.stack import programs
from tests.support.api import LOOPBACK_OPTIONS, Api
from tests.support.build_services import TOOLS
from tests.support.image import Image
from tests.support.needs import need
from tests.support.waiting import ROOT, eventually, free_port

CONTAINERFILE = ROOT / "deploy/Containerfile"
PROBES = {"gateway": "/.kimo/healthz", "web": "/healthz", "courier": "/healthz"}
PAGES = ("admin/login/", "static/kimo/live.js", "static/unfold/css/styles.css", "api/v1/docs")
# This maps each folder of the checkout to its path in the installed wheel.
INSTALLED_PATHS = {name: name for name in ("kimo", "projects", "billing", "environments")}
INSTALLED_PATHS |= {"templates": "kimo/templates", "examples": "kimo/examples"}


@pytest.mark.slow
def test_kimo_runs_from_its_image_as_its_user_on_a_read_only_root(transactional_db, receiver, tmp_path):
    need(
        os.geteuid() == 0 and shutil.which("buildah") and shutil.which("busybox"),
        "It needs root, buildah and busybox",
    )
    image = Image(tmp_path, TOOLS="")  # The tools take 500 MB, and other tests cover them.
    sockets = (settings.HOME.redis_socket, settings.HOME.postgres_sockets / ".s.PGSQL.5432")
    sockets[0].chmod(0o666)  # The socket's folder stays private.
    ports = {name: free_port() for name in PROBES}
    environ = {
        "KIMO_DATABASE_URL": f"postgresql://kimo@%2Ftmp/{settings.DATABASES['default']['NAME']}",
        "KIMO_REDIS_URL": "unix:///tmp/redis",
        "KIMO_SECRET_KEY": settings.SECRET_KEY,
        "KIMO_BIND": "127.0.0.1",
        "KIMO_PORT": str(ports["gateway"]),
        "KIMO_WEB_ADDRESS": f"127.0.0.1:{ports['web']}",
        "KIMO_WEBHOOK_ALLOWED_NETWORKS": "127.0.0.1/32",
    }
    with ExitStack() as running:
        running.callback(shutil.rmtree, tmp_path / "store")
        (installed,) = image.root.glob("opt/kimo/lib/*/site-packages")
        shipped = {
            f"{target}/{name}"
            for folder, target in INSTALLED_PATHS.items()
            for name in files_in(ROOT / folder)
        }
        assert {"kimo/core/migrations/0001_initial.py", "kimo/static/kimo/live.js"} < shipped
        assert [name for name in shipped if not (installed / name).exists()] == []
        assert list(installed.glob("django/db/__pycache__/*.pyc"))

        setup = image.command("manage", "setup", "--json", environ=environ, sockets=sockets)
        key = json.loads(subprocess.check_output(setup))["API key"]
        client, processes = running.enter_context(httpx.Client(timeout=60, **LOOPBACK_OPTIONS)), []
        for name, port in ports.items():
            command = image.command(
                "serve", name, environ=environ | {"KIMO_PROBE_PORT": str(port)}, sockets=sockets
            )
            process = subprocess.Popen(command, preexec_fn=die_with_parent(signal.SIGKILL))
            running.enter_context(process), running.callback(process.kill), processes.append(process)
        for name, path in PROBES.items():
            eventually(lambda url=f"http://127.0.0.1:{ports[name]}{path}": client.get(url).is_success, 120)
        assert {psutil.Process(each.pid).uids().real for each in processes} == {10001}

        served = Api(f"http://127.0.0.1:{ports['gateway']}", key)
        assert [client.get(f"{served.origin}/{page}").status_code for page in PAGES] == [200] * len(PAGES)
        error_page = client.get(served.origin, headers={"Host": "none.localhost", "Accept": "text/html"})
        assert error_page.text.startswith("<!doctype")
        assert "demo-web" in [template["name"] for template in served.all("templates")]
        webhook = served.create("webhooks", url=receiver().url)["id"]
        assert served.post(f"webhooks/{webhook}:ping?wait=30").json()["state"] == "succeeded"
        for process in processes:
            process.terminate()
        assert [process.wait(60) for process in processes] == [0] * len(processes)


@pytest.mark.slow
def test_the_image_installs_each_tool_in_its_tested_version(tmp_path):
    """This runs that step outside a container, with its folders moved and with this machine's downloads."""
    step = re.search(r'^RUN (if \[ -n "\$TOOLS" \].+?\bfi)$', CONTAINERFILE.read_text(), re.M | re.S)[1]
    programs.fetch(*TOOLS)
    (tmp_path / "conda").symlink_to(programs.cache_folder())
    (links := tmp_path / "kimo/bin").mkdir(parents=True)
    script = re.sub(r"/(opt|tmp)/", f"{tmp_path}/", step).replace("python3", sys.executable)
    subprocess.run(["sh", "-ec", script], env=os.environ | {"TOOLS": " ".join(TOOLS)}, check=True)
    for tool, _, version in (spec.partition("=") for spec in TOOLS):
        option = "version" if tool == "cosign" else "--version"
        banner = subprocess.run([links / tool, option], capture_output=True, text=True, check=True)
        assert f"{version}." in banner.stdout + banner.stderr


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return [path.relative_to(folder) for path in files if not path.name.startswith(".")]
