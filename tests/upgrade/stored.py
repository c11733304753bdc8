"""Helpers that create, through the API, one of each kind of object that Kimo stores."""

import re
import signal
import time
from types import SimpleNamespace

from tests.support.api import Invoice, expect
from tests.support.build_services import FROM_BUSYBOX, fake_pip_install
from tests.support.waiting import eventually

COLLECTIONS = ("organizations", "projects", "keys", "templates", "webhooks", "snapshots", "runs", "credits")
CREATE_FILES = """mkdir -p deep/empty; seq 300000 >deep/numbers; printf '\\377\\0' >'café 1'
    echo 'echo ran' >tool; chmod 750 tool; ln -s deep/numbers link; echo mine >private; chmod 600 private"""
LIST_FILES = """find . -mindepth 1 ! -name app.py -printf '%p %y %m %l\\n' | sort
    find . -type f ! -name app.py -exec sha256sum {} + | sort"""


def make(stack, build_services, receiver):
    """Create the objects, and return them with the API's responses about them, for later comparison."""
    staff, made = stack.api, SimpleNamespace()
    organization = staff.create("organizations", name="Lab")["id"]
    made.api = api = staff.with_new_key(organization=organization)
    api.create("projects", name="finals", max_instances_per_team=3)
    staff.create("credits", organization=organization, amount="0.10", reason="Welcome")
    made.webhook = api.create("webhooks", url=receiver.url, events=["snapshot.*"])

    made.context = expect(api.put("contexts", content=build_services.busybox_context()), 200)["digest"]
    lines = [FROM_BUSYBOX, "RUN echo built >/greeting", fake_pip_install("creaky")]
    made.built = api.version(containerfile="\n".join(lines), context=made.context, setup="cp /greeting .")
    made.private = api.version(
        image=build_services.private_image, registry_auth=build_services.login, command="sleep 999"
    )

    made.environment = api.environment(public=True, secret_env={"TOKEN": "hush"}).becomes("active", 90)
    made.workspace = made.environment.output(f"{CREATE_FILES}; {LIST_FILES}")
    made.environment.do("suspend")
    made.instance = api.instance({"ttl": "2h"}).becomes("Running", 90)
    made.flag, made.endpoint = made.instance["flag"], made.instance.url

    made.volume = api.volume().becomes("available", 90)
    session = api.session(volume_id=made.volume.id).becomes("running", 90)
    made.files = session.output(f"{CREATE_FILES}; {LIST_FILES}")
    made.volume_files = session.output(f"cd $VOLUME; {CREATE_FILES}; {LIST_FILES}")
    made.run = session.run("seq 100000")["id"]
    made.snapshot = session.snapshot().becomes("ready", 90)
    session.delete(), session.becomes("stopped")
    made.built.becomes("ready", 240), made.private.becomes("ready", 240)

    made.invoice = Invoice.draft(api)
    expect(staff.post(f"{made.invoice.path}:finalize"), 200)
    made.session = api.session(secret_env={"TOKEN": "hush"}).becomes("running", 90)
    made.session.output("echo before >note")

    paths = [f"{made.built.path}/{part}" for part in ("sbom", "findings", "logs")]
    paths += [f"{made.invoice.path}{part}" for part in ("", "/csv")] + [f"runs/{made.run}/stdout"]
    made.documents = {path: api.get(path).raise_for_status().content for path in paths}
    made.rows = {name: staff.all(name, limit=1000) for name in COLLECTIONS}
    made.traces = {each: each.trace() for each in (made.environment, made.instance, session, made.built)}
    return made


def stop_with_usage_unreported(stack):
    """Stop the stack, and return a time up to which pods ran that only the meter's log has recorded."""
    log = stack.home.path / "meter" / ("node-1.log" if stack.namespace else "local.log")
    with stack.supervisor_frozen():
        stack.process("web").kill()
        since, meter_time = time.time(), time.monotonic()
        eventually(lambda: max(map(float, re.findall(r'"until":([\d.]+)', log.read_text()))) > meter_time + 3)
        stack.up.send_signal(signal.SIGINT)
    assert stack.up.wait(60) == 0
    return since + 2
