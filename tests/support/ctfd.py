"""Calls Kimo as the plugin `ctfd-chall-manager` does."""

import json

import httpx

from tests.support.api import LOOPBACK_OPTIONS, expect


class Plugin(httpx.Client):
    def __init__(self, api):
        address = httpx.URL(f"{api.origin}/ctfd/api/v1/", username="ctfd", password=api.key)
        super().__init__(base_url=address, transport=api.custom_transport, timeout=70, **LOOPBACK_OPTIONS)

    def add(self, number, scenario, **fields):
        form = {"timeout": None, "until": None, "additional": {}, "min": 0, "max": 0, **fields}
        return self.post("challenge", json={"id": str(number), "scenario": scenario, **form})

    def change(self, number, **fields):
        mask = ",".join(name for name in fields if name != "updateStrategy")
        return self.patch(f"challenge/{number}", json={**fields, "updateMask": mask})

    def launch(self, number, source):
        return self.post("instance", json={"challengeId": str(number), "sourceId": str(source)})

    def instance(self, number, source):
        return expect(self.get(f"instance/{number}/{source}"), 200)

    def renew(self, number, source):
        return self.patch(f"instance/{number}/{source}", json={})

    def all(self, path, **query):
        return [json.loads(line)["result"] for line in self.get(path, params=query).iter_lines()]


def status_and_grpc_code(response, words=""):
    """Return an error's HTTP status and gRPC code.

    Asserts that the error has the shape that the plugin reads, and that its message contains `words`.
    """
    error = response.json()
    assert error.keys() == {"code", "message", "details"}
    assert words in error["message"]
    return response.status_code, error["code"]
