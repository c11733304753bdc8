import pytest

from tests.environments.gateway.conftest import request
from tests.support.logs import captured_logs
from tests.support.waiting import eventually


@pytest.fixture
def lines(environment):
    with captured_logs() as lines:
        yield lines


def test_a_proxied_request_is_logged_without_its_url_and_gets_no_request_id_header(
    lines, send, upstream, environment
):
    answers = send(request("GET /hidden?a=hidden", close=False) + request("GET /", "X-Request-Id: mine"))
    assert (b"request-id" in answers.lower(), upstream.received.lower().count(b"request-id")) == (False, 1)
    eventually(lambda: len(lines) == 2)
    assert [(line["object_id"], line["status"]) for line in lines] == [(environment.id, 200)] * 2
    assert (lines[1]["request_id"], "hidden" in str(lines), "app." in str(lines)) == ("mine", False, False)


@pytest.mark.parametrize(("host", "status"), [(b"nothing.localhost", 404), (b"localhost", 503)])
def test_the_gateways_own_responses_have_a_request_id(lines, send, host, status):
    answer = send(request().replace(b"app.localhost", host))
    (line,) = eventually(lambda: lines)
    assert (line["status"], f"X-Request-Id: {line['request_id']}\r\n".encode() in answer) == (status, True)
