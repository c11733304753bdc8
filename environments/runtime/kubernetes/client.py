"""The official client, used for its credentials and transport.

Its generated model classes are left out: importing them costs every process a second and 20 MB.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from kubernetes import client, config
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import HTTPError

from environments.runtime.workloads import RuntimeUnavailable

CONNECT_TIMEOUT_S = 3
READ_TIMEOUT_S = 8


class Refused(RuntimeUnavailable):
    """The API server's answer was not a success. Unless a caller knows better, that is an outage."""

    def __init__(self, http_status: int, body: bytes) -> None:
        self.http_status, self.detail = http_status, body.decode(errors="replace")[:500]
        with suppress(ValueError, KeyError, TypeError):
            self.detail = json.loads(body)["message"][:500]
        super().__init__(f"Kubernetes answered {http_status}: {self.detail}")


@contextmanager
def accepting(*statuses: int) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        if refusal.http_status not in statuses:
            raise


class Client:
    def __init__(self, kubeconfig: str) -> None:
        self.kubeconfig = kubeconfig

    @cached_property
    def _api(self) -> Any:
        settings = client.Configuration()
        try:
            if self.kubeconfig:
                config.load_kube_config(self.kubeconfig, client_configuration=settings, persist_config=False)
            else:
                config.load_incluster_config(client_configuration=settings)
        except (config.ConfigException, OSError) as error:
            raise RuntimeUnavailable(f"No credentials for Kubernetes. Set KUBECONFIG. ({error})") from None
        settings.retries, settings.connection_pool_maxsize = False, 16
        return client.ApiClient(settings)

    def call(self, method: str, path: str, body: Any = None, **query: Any) -> bytes:
        with self._open(method, path, body, query) as response:
            return response.data

    def apply(self, path: str, manifest: Any) -> bytes:
        query = {"fieldManager": "kimo", "force": "true"}
        with self._open("PATCH", path, manifest, query, "application/apply-patch+yaml") as response:
            return response.data

    def merge(self, path: str, patch: Any) -> bytes:
        with self._open("PATCH", path, patch, {}, "application/merge-patch+json") as response:
            return response.data

    def stream(self, path: str, **query: Any) -> Iterator[Any]:
        with self._open("GET", path, None, query) as response:
            try:
                yield from map(json.loads, response)
            except BaseException:
                response.close()  # Half read, the connection is of no use to the next call.
                raise

    @contextmanager
    def _open(
        self, method: str, path: str, body: Any, query: dict[str, Any], content_type: str = "application/json"
    ) -> Iterator[BaseHTTPResponse]:
        try:
            request = self._api.param_serialize(
                method,
                path,
                query_params=list(query.items()),
                header_params={"Content-Type": content_type},
                body=body,
                auth_settings=["BearerToken"],
            )
            response = self._api.call_api(
                *request, _request_timeout=(CONNECT_TIMEOUT_S, READ_TIMEOUT_S)
            ).response
            if response.status >= 300:
                raise Refused(response.status, response.data)
            yield response
        except (HTTPError, OSError, json.JSONDecodeError, client.ApiException) as error:
            raise RuntimeUnavailable(f"Kubernetes cannot be reached: {error}") from None
