import json
import threading

import pytest
from django.core.management import call_command

from kimo.core.models import IdempotentRequest
from kimo.core.scheduling.notifications import notifier
from tests.support.api import Api, expect, status_and_code
from tests.support.asgi import AsgiTransport
from tests.support.waiting import eventually, run_concurrently

INVALID = (400, "invalid_request")


@pytest.mark.parametrize("header", ["", "Bearer wrong", "Basic YTpi", "Bearer"])
def test_a_key_is_needed(api, header):
    response = api.get("me", headers={"Authorization": header})
    assert status_and_code(response) == (401, "unauthenticated")
    assert response.headers["WWW-Authenticate"] == "Bearer"


def test_a_final_slash_is_optional(api):
    assert api.read("projects") == api.read("projects/")
    assert api.read("me/")["staff"] is False


def test_wrong_routes_and_methods_answer_in_json(api):
    assert status_and_code(api.get("nothing")) == (404, "not_found")
    assert status_and_code(api.put("projects")) == (405, "method_not_allowed")
    assert status_and_code(api.request("TRACE", "projects")) == (405, "method_not_allowed")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_is_parsed_as_json_whatever_its_content_type(api, encoding):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    response = api.post("projects", content='{\r\n"name": " Équipe "}'.encode(encoding), headers=form)
    assert expect(response, 201)["name"] == "Équipe"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b"\xff\x00\xfe", "not valid JSON"),
        (b'{"name": NaN}', "not a number"),
        (b'{"name": "a\\u0000"}', "NUL"),
        (b'{"name": "\\ud800"}', "surrogate"),
        (b'{"name":' + b"[" * 50000, "nested"),
        (b'{"nmae": "a"}', "Did you mean name?"),
        (b'{"name": {}}', "name:"),
        (b"{}", "name: This field is required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(api, body, cause):
    response = api.post("projects", content=body)
    assert status_and_code(response) == INVALID
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "query", ["limit=0", "limit=x", "cursor=x", "cursor=cD14", "wait=x", "status=x", "name=%00"]
)
def test_a_bad_query_parameter_is_rejected(api, query):
    assert status_and_code(api.get(f"environments?{query}")) == INVALID


def test_cursors_go_through_everything_once_newest_first(api):
    made = [api.create("projects", name=f"p{number}")["name"] for number in range(5)]
    page, seen = api.read("projects", limit=2), []
    api.create("projects", name="late")
    while True:
        seen += [project["name"] for project in page["results"]]
        if not page["next"]:
            break
        page = api.get(page["next"]).json()
    assert seen == [*reversed(made), "default"]


def test_a_repeated_idempotency_key_returns_the_first_result(api):
    first, again = (api.post("keys", json={"name": "a"}, headers={"Idempotency-Key": "1"}) for _ in range(2))
    assert expect(first, 201) == expect(again, 201)
    assert first.json()["secret"] not in json.dumps(list(IdempotentRequest.objects.values()), default=str)
    assert status_and_code(api.post("keys", json={"name": "b"}, headers={"Idempotency-Key": "1"})) == INVALID


def test_simultaneous_repeats_take_effect_once(api):
    body = {"template": api.template()["name"]}
    answers = run_concurrently(
        *[lambda: api.post("environments", json=body, headers={"Idempotency-Key": "1"})] * 6
    )
    assert {expect(answer, 201)["id"] for answer in answers} == {
        each["id"] for each in api.all("environments")
    }
    assert len(api.all("environments")) == 1


def test_an_idempotency_key_is_scoped_to_the_caller_and_reusable_after_an_error(api, other_org_api):
    once = {"Idempotency-Key": "1"}
    assert status_and_code(api.post("projects", json={"name": "default"}, headers=once)) == INVALID
    ours, theirs = (
        expect(each.post("projects", json={"name": "a"}, headers=once), 201) for each in (api, other_org_api)
    )
    assert ours["id"] != theirs["id"]


def test_waiting_requests_hold_no_thread_and_no_database_connection(api):
    instance, clients = api.instance(), 20  # The pool has fewer connections than this.

    def count_then_end():
        try:
            eventually(lambda: len(notifier.waiters.get(instance.id, ())) == clients)
            return eventually(lambda: threading.active_count() < before + clients + clients // 2)
        finally:
            instance.delete()

    with AsgiTransport() as transport:
        served, before = Api(api.origin, api.key, transport), threading.active_count()
        has_few_threads, *shown = run_concurrently(
            count_then_end, *[lambda: served.read(instance.path, wait=60)] * clients
        )
    assert has_few_threads is True, "Only the clients' own threads may have been added"
    assert {each["phase"] for each in shown} == {"Deleted"}


@pytest.mark.slow
def test_the_openapi_document_is_valid_and_complete(api, tmp_path):
    call_command("spectacular", "--validate", "--fail-on-warn", file=tmp_path / "schema.yaml")
    paths = api.get("schema", headers={"Authorization": ""}).json()["paths"]
    assert {"/api/v1/environments/{id}:wake", "/api/v1/environments/{id}/trace", "/api/v1/me"} <= paths.keys()
