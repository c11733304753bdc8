"""End-to-end tests of an event that CTFd runs, through the calls that its plugin makes."""

import html
import re
from concurrent.futures import ThreadPoolExecutor

from kimo.core.db.ids import random_label
from tests.support.api import expect
from tests.support.ctfd import Plugin, status_and_grpc_code
from tests.support.waiting import eventually


def test_a_challenge_is_launched_renewed_solved_and_destroyed(stack):
    project = stack.api.create("projects", name=random_label(8))["id"]
    plugin = Plugin(stack.api.with_new_key(project=project, only="instances"))
    expect(plugin.add(1, "demo-web", timeout="600s"), 200)
    made = expect(plugin.launch(1, 7), 200)
    page = html.unescape(stack.request(made["connectionInfo"], "/?q='+OR+1=1--").text)
    assert re.findall(r"flag\{\w+\}", page) == plugin.instance(1, 7)["flags"]
    assert expect(plugin.renew(1, 7), 200)["until"] > made["until"]
    expect(plugin.delete("instance/1/7"), 200)
    eventually(lambda: stack.request(made["connectionInfo"]).status_code == 404)

    expect(plugin.add(2, stack.api.template(command=["sleep", "600"])["name"]), 200)
    with ThreadPoolExecutor(1) as thread:
        never_ready = thread.submit(plugin.launch, 2, 7)
        eventually(lambda: plugin.all("instance"))
        expect(plugin.delete("challenge/2"), 200)
        assert status_and_grpc_code(never_ready.result(), "Deleted on request") == (500, 13)
