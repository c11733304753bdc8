"""Tests of the calls of E2B's `Template` builder that need no pod."""

import asyncio
import subprocess

import httpx
import pytest

from environments.catalog import lifecycle as catalog
from environments.catalog.models import Context, Template
from environments.compat.e2b.templates import lifecycle, names, upload_lifecycle, variables
from environments.compat.e2b.templates.models import CopiedFiles, TemplateBuild
from kimo.core.errors import Invalid
from kimo.ops.retention import delete_old
from projects import quotas
from projects.models import Organization
from tests.environments.snapshots.folders import stored_objects
from tests.support.api import expect
from tests.support.asgi import AsgiTransport
from tests.support.registry import layer
from tests.support.waiting import later

FILES_HASH = "a" * 64
COPY = {"type": "COPY", "args": ["file", "."], "filesHash": FILES_HASH}


def call(api, method, path, **body):
    return api.request(method, f"{api.origin}/e2b/{path}", json=body or None)


def start(api, name, *steps, **body):
    """Request a build and start it, and return the answer to that."""
    build = expect(call(api, "POST", "v3/templates", name=name), 202)
    path = f"v2/templates/{build['templateID']}/builds/{build['buildID']}"
    return call(api, "POST", path, **{"fromImage": "e2bdev/base", "steps": steps} | body)


def run(command):
    return {"type": "RUN", "args": [command]}


def end_build(api, name, command, *, succeeds=True, **body):
    """Start a build, end it without running it, and return its version."""
    assert start(api, name, run(command), **body).status_code == 202
    version = Template.objects.latest("created_at")
    if version.is_transitional:
        (catalog.finish if succeeds else catalog.cancel)(version, actor="test")
    return version


def upload_link(api):
    expect(call(api, "POST", "v3/templates", name="app"), 202)
    return expect(call(api, "GET", f"templates/app/files/{FILES_HASH}"), 201)


def put(url, content):
    """Send an upload as the SDK does, with no key."""
    with httpx.Client(transport=AsgiTransport()) as client:
        return client.put(url, content=content)


def test_a_tag_moves_only_when_its_build_succeeds(api, other_org_api):
    organization = api.read("me")["organization"]
    first, second = end_build(api, "My_App", "one"), end_build(api, "my_app:next", "two")
    end_build(api, "my_app", "three", succeeds=False)
    assert [names.resolve(organization, each) for each in ("my_app", "my_app:next")] == [first, second]
    assert call(api, "GET", "templates/aliases/my-app").status_code == 404
    assert call(other_org_api, "GET", "templates/aliases/my_app").status_code == 404
    assert "is not a template" in start(other_org_api, "x", fromImage="", fromTemplate=first.pk).text

    expect(call(api, "POST", "templates/tags", target="my_app:next", tags=["default"]), 201)
    assert names.resolve(organization, "my_app") == second
    assert call(api, "DELETE", "templates/tags", name="my_app", tags=["next"]).status_code == 204
    with pytest.raises(Invalid, match="has no tag 'next'"):
        names.resolve(organization, "my_app:next")
    assert [each["tag"] for each in call(api, "GET", "templates/my_app/tags").json()] == ["default"]
    assert end_build(api, "my_app", "two") != first
    assert end_build(api, "my_app", "four") == end_build(api, "my_app", "four")
    assert end_build(api, "my_app", "four") != end_build(api, "my_app", "four", force=True)

    posted = api.create("templates", name=first.name)
    assert names.resolve(organization, "my_app").pk == posted["id"]
    limited = api.with_new_key(project="default")
    assert call(limited, "POST", "v3/templates", name="app").status_code == 403
    assert [call(each, "DELETE", "templates/my_app").status_code for each in (limited, api, api)] == [
        403,
        204,
        404,
    ]
    assert call(api, "GET", "templates/aliases/my_app").status_code == 404


def test_an_upload_is_bounded_belongs_to_one_organization_and_expires(api, other_org_api, monkeypatch):
    organization, archive, signer = (
        api.read("me")["organization"],
        layer({"file": "text"}),
        api.with_new_key(),
    )
    url = upload_link(signer)["url"]
    assert "have not been uploaded" in start(api, "app", COPY).text
    assert [put(url + "x", archive).status_code, put(url, b"no archive").status_code] == [401, 400]
    Organization.objects.filter(pk=organization).update(quota={"storage_gib": 1.5 * len(archive) / 2**30})
    assert [put(url, archive).status_code for _ in range(2)] == [200, 429]
    assert quotas.count(organization)[None].storage_gib == pytest.approx(len(archive) / 2**30, rel=1e-3)
    assert (upload_link(api)["present"], upload_link(other_org_api)["present"]) == (True, False)
    assert start(other_org_api, "app", COPY).status_code == 400

    async def endless():
        for _ in range(100):
            yield archive

    monkeypatch.setattr(upload_lifecycle.contexts, "MAX_BYTES", len(archive))
    with pytest.raises(upload_lifecycle.TooLarge):
        asyncio.run(upload_lifecycle.receive(organization, FILES_HASH, endless()))
    with monkeypatch.context() as patch:
        patch.setattr(upload_lifecycle, "URL_LIFETIME", -1)
        assert put(url, archive).status_code == 401
    assert api.delete(f"keys/{signer.read('me')['key']}").is_success
    assert put(url, archive).status_code == 401

    assert stored_objects("e2b-files")
    with later(2 * 86400):
        delete_old()
    assert (CopiedFiles.objects.count(), TemplateBuild.objects.count()) == (0, 0)
    assert not stored_objects("e2b-files")


def test_failed_builds_do_not_use_up_the_limit_on_contexts(api, monkeypatch):
    monkeypatch.setattr(lifecycle, "KEPT_UNUSED_CONTEXTS", 1)
    good = end_build(api, "app", "good")
    for attempt in range(4):
        end_build(api, "app", f"attempt {attempt}", succeeds=False)
    assert Context.objects.count() == len(stored_objects("contexts")) == 3
    assert Context.objects.filter(digest=good.definition.context).exists()


def test_a_bad_build_is_refused_with_its_cause(api):
    doubling = {"type": "ENV", "args": ["A", "x", *["A", "$A$A"] * 40]}
    for cause, steps, body in [
        ("Step 2 (USER): 'a\\\\nRUN b' is not", [run("true"), {"type": "USER", "args": ["a\nRUN b"]}], {}),
        ("missing or empty", [{"type": "RUN"}], {}),
        ("Choose one of", [{"type": "EXPOSE"}], {}),
        ("relative path", [COPY | {"args": ["../up", "."]}], {}),
        ("octal", [COPY | {"args": ["file", ".", "", "u+s"]}], {}),
        ("name of letters", [{"type": "ENV", "args": ["A B", "c"]}], {}),
        ("24 KiB", [doubling], {}),
        ("GOPATH must be set", [{"type": "WORKDIR", "args": ["$GOPATH/src"]}], {}),
        ("start from an image", [{"type": "USER", "args": ["root"]}], {}),
        ("not the name of an image", [], {"fromImage": "a.b\nRUN c/d"}),
        ("either", [], {"fromTemplate": "base"}),
        ("get-login-password", [], {"fromImageRegistry": {"type": "aws"}}),
    ]:
        answer = start(api, "app", *steps, **body)
        assert (answer.status_code in (400, 501), cause in answer.text) == (True, True), answer.text
    assert (Template.objects.filter(name="app").count(), Context.objects.count()) == (0, 0)


def test_a_variable_is_expanded_and_all_else_stays_text():
    env = {"ODD": variables.expand("'\"`id` $(id) $1 \\\n$", {})}
    env["BOTH"] = variables.expand("${ODD}X:$OUTER:$UNSET", env)
    script = f'{variables.to_exports(env)}\nprintf %s "$BOTH"'
    shown = subprocess.check_output(["sh", "-c", script], env={"OUTER": "a  *"}, text=True)
    assert shown == "'\"`id` $(id) $1 \\\n$X:a  *:"
