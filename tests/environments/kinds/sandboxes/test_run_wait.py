from environments.runs import lifecycle
from tests.support.api import expect
from tests.support.needs import on_local


@on_local
def test_a_run_with_an_idempotency_key_is_answered_with_its_result(api, runtime, monkeypatch):
    """The run starts after the key is committed, and so after the response was first built."""
    monkeypatch.setattr(lifecycle, "LINGER_S", 20)
    request = {"json": {"command": "echo done"}, "headers": {"Idempotency-Key": "1"}}
    run = expect(api.post(f"{runtime.session(api).path}/runs?wait=5", **request), 201)
    assert (run["state"], run["stdout"]) == ("succeeded", "done\n")
