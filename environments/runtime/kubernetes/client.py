"""Calls the Kubernetes API, with the official client's credentials and transport.

Its generated model classes are left out: importing them costs every process a second and 20 MB.
"""

import asyncio
import json
import ssl
import threading
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, cached_property
from typing import Any
from urllib.parse import urlencode

import websocket
from kubernetes import client, config
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import HTTPError, NewConnectionError
from urllib3.exceptions import TimeoutError as TransportTimeout
from websocket import WebSocket
from yaml import YAMLError

from environments.runtime.workloads import NeedsOperator, RuntimeUnavailable, SpecRejected

CONNECT_TIMEOUT_S = 3
READ_TIMEOUT_S = 8
CIRCUIT_OPEN_S = 15
# The server ends each watch before the client's read would time out, so silence means a dead connection.
WATCH_TIMEOUT_S = 5
# A followed log has no keep-alive, so a silent one is opened again in case its connection has died.
LOG_SILENCE_S = 60
JSON = "application/json"
AUTH = ["BearerToken"]
# Other answers of 403 (a full quota, a missing permission) last only until the operator fixes them.
PERMANENT_403_MESSAGES = ("violates PodSecurity", "RuntimeClass", "usage per ", "denied")
NODE_PORTS_EXHAUSTED = "range is full"
NO_VERIFY = "none"


class KubernetesTimeout(RuntimeUnavailable):
    """The API server did not answer in time."""


class KubernetesError(RuntimeUnavailable):
    """The API server answered with an error status. Unless a caller handles it, that counts as an outage."""

    def __init__(self, http_status: int, body: bytes) -> None:
        self.http_status, self.detail = http_status, body.decode(errors="replace")[:500]
        with suppress(ValueError, KeyError, TypeError):
            self.detail = json.loads(body)["message"][:500]
        super().__init__(f"Kubernetes answered {http_status}: {self.detail}")


@contextmanager
def ignore_status(*statuses: int) -> Iterator[None]:
    """Suppress a KubernetesError that has one of these HTTP statuses."""
    try:
        yield
    except KubernetesError as error:
        if error.http_status not in statuses:
            raise


@contextmanager
def classify_errors() -> Iterator[None]:
    """Raise a KubernetesError again as SpecRejected or NeedsOperator, if it means either."""
    try:
        yield
    except KubernetesError as error:
        is_permanent = any(text in error.detail for text in PERMANENT_403_MESSAGES)
        if error.http_status in (400, 413, 422) or (error.http_status == 403 and is_permanent):
            raise SpecRejected(error.detail) from None
        if error.http_status == 403 or NODE_PORTS_EXHAUSTED in error.detail:
            raise NeedsOperator(error.detail) from None
        raise


class KubernetesClient:
    def __init__(self, kubeconfig: str) -> None:
        self.kubeconfig = kubeconfig
        self._circuit_open_until = 0.0
        self._trial_call = threading.Lock()

    @cached_property
    def _api(self) -> Any:
        """Return the official client. Raises RuntimeUnavailable if there are no credentials."""
        settings = client.Configuration()
        try:
            if self.kubeconfig:
                config.load_kube_config(self.kubeconfig, client_configuration=settings, persist_config=False)
            else:
                config.load_incluster_config(client_configuration=settings)
        except (config.ConfigException, OSError, YAMLError) as error:
            raise RuntimeUnavailable(f"No credentials for Kubernetes. Set KUBECONFIG. ({error})") from None
        settings.retries, settings.connection_pool_maxsize = False, 16
        settings.keep_alive = True  # A load balancer drops an idle connection silently.
        api = client.ApiClient(settings)
        # The client has no setting for an SSLContext, so this uses its undocumented `rest_client`.
        files = dict.fromkeys(["ca_certs", "cert_file", "key_file"])  # The context has loaded these.
        api.rest_client.pool_manager.connection_pool_kw |= files | {"ssl_context": _tls_context(settings)}
        return api

    def call(self, method: str, path: str, body: Any = None, **query: Any) -> bytes:
        """Send a request with a JSON body, and return the response's body. Raises RuntimeUnavailable."""
        return self._request(method, path, body, query)

    def apply(self, path: str, manifest: Any) -> bytes:
        """Create or update an object by server-side apply, and return the response's body."""
        query = {"fieldManager": "kimo", "force": "true"}
        return self._request("PATCH", path, manifest, query, "application/apply-patch+yaml")

    def merge_patch(self, path: str, patch: Any) -> bytes:
        return self._request("PATCH", path, patch, {}, "application/merge-patch+json")

    def strategic_merge_patch(self, path: str, patch: Any) -> bytes:
        return self._request("PATCH", path, patch, {}, "application/strategic-merge-patch+json")

    def list_objects(self, collection: str, **query: str) -> Any:
        """Return the decoded list at that path, with its `items` and `metadata`."""
        return json.loads(self.call("GET", collection, **query))

    def watch(self, collection: str, version: str, **selectors: str) -> Iterator[tuple[Any, bool] | None]:
        """Yield each object that changes after that version, and whether it was deleted, without end.

        None is a keep-alive. Raises KubernetesError, with 410 if the version is too old.
        """
        query = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "timeoutSeconds": WATCH_TIMEOUT_S,
            **selectors,
        }
        while True:
            for event in self._stream(collection, resourceVersion=version, **query):
                item = event["object"]
                if event["type"] == "ERROR":
                    raise KubernetesError(item.get("code", 500), json.dumps(item).encode())
                version = item["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    yield item, event["type"] == "DELETED"
            yield None

    async def follow_log(self, path: str, **query: Any) -> AsyncGenerator[bytes, None]:
        """Yield a container's log as it comes, holding no thread, and a newline once the container has ended.

        It stops early after LOG_SILENCE_S with no output, and yields nothing if the container has not run.
        """
        import aiohttp  # Late, since most processes never need it.

        headers, settings = await asyncio.to_thread(self.auth_headers), self._api.configuration
        timeout = aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S, sock_read=LOG_SILENCE_S)
        url, server_name = f"{settings.host}{path}?follow=true&{urlencode(query)}", settings.tls_server_name
        try:
            async with (
                aiohttp.ClientSession(headers=headers, timeout=timeout) as session,
                session.get(url, ssl=self.tls_context(), server_hostname=server_name) as response,
            ):
                if response.ok:
                    async for chunk in response.content.iter_any():
                        yield chunk
                    yield b"\n"
                elif response.status not in (400, 404):
                    raise KubernetesError(response.status, await response.read())
        except aiohttp.SocketTimeoutError:
            return
        except aiohttp.ClientError as error:
            raise RuntimeUnavailable(f"Kubernetes cannot be reached: {error}") from None

    def auth_headers(self) -> dict[str, str]:
        """Return the current Authorization header, for connections made without the official client."""
        _, _, headers, *_ = self._api.param_serialize("GET", "/", auth_settings=AUTH)
        return {name: value for name, value in headers.items() if name.lower() == "authorization"}

    def tls_context(self, ca_file: str = "") -> ssl.SSLContext:
        """Return a TLS context that has the client's certificate, and trusts `ca_file` or the cluster's CA.

        With no `ca_file`, it verifies nothing if the kubeconfig has `insecure-skip-tls-verify`.
        """
        return _tls_context(self._api.configuration, ca_file)

    @contextmanager
    def open_websocket(self, path: str, query: list[tuple[str, str]], protocol: str) -> Iterator[WebSocket]:
        """Yield a WebSocket to the API server. `kubernetes.stream` has no timeout, and patches the client."""
        settings = self._api.configuration
        try:
            connection = websocket.create_connection(
                f"ws{settings.host.removeprefix('http')}{path}?{urlencode(query)}",
                timeout=READ_TIMEOUT_S,
                header=self.auth_headers(),
                subprotocols=[protocol],
                suppress_origin=True,
                sslopt={"context": self.tls_context(), "server_hostname": settings.tls_server_name},
                http_no_proxy=["*"],
            )
            try:
                yield connection
            finally:
                connection.shutdown()
        except websocket.WebSocketBadStatusException as error:
            raise KubernetesError(error.status_code, error.resp_body or b"") from None
        except (websocket.WebSocketException, OSError) as error:
            raise RuntimeUnavailable(f"Kubernetes cannot be reached: {error}") from None

    def _stream(self, path: str, **query: Any) -> Iterator[Any]:
        """GET the path, and yield each line of the response as decoded JSON."""
        with self._open("GET", path, None, query) as response:
            try:
                yield from map(json.loads, response)
            except BaseException:
                response.close()  # A half-read connection must not go back to the pool.
                raise

    def _request(
        self, method: str, path: str, body: Any, query: dict[str, Any], content_type: str = JSON
    ) -> bytes:
        """Send a request through the circuit breaker, unless it is for a log, and return the body."""
        is_relayed = path.endswith("/log")  # A node sends it, so a timeout says nothing of the API server.
        breaker = nullcontext() if is_relayed else self._circuit_breaker()
        with breaker, self._open(method, path, body, query, content_type) as response:
            return response.data

    @contextmanager
    def _circuit_breaker(self) -> Iterator[None]:
        """For a while after a timeout, let one call through at a time, so that not all threads hang.

        The other calls raise RuntimeUnavailable. A call that succeeds lifts the restriction.
        """
        is_open = time.monotonic() < self._circuit_open_until
        if is_open and not self._trial_call.acquire(timeout=0.1):
            raise RuntimeUnavailable("Kubernetes cannot be reached: it has stopped answering.")
        try:
            yield
            self._circuit_open_until = 0
        except KubernetesTimeout:
            self._circuit_open_until = time.monotonic() + CIRCUIT_OPEN_S
            raise
        finally:
            if is_open:
                self._trial_call.release()

    @contextmanager
    def _open(
        self, method: str, path: str, body: Any, query: dict[str, Any], content_type: str = JSON
    ) -> Iterator[BaseHTTPResponse]:
        """Yield the unread response to a request. Raises KubernetesError, or another RuntimeUnavailable."""
        headers = {"Content-Type": content_type}
        try:
            request = self._api.param_serialize(
                method, path, query_params=query, header_params=headers, body=body, auth_settings=AUTH
            )
            timeouts = (CONNECT_TIMEOUT_S, READ_TIMEOUT_S)
            response = self._api.call_api(*request, _request_timeout=timeouts).response
            if response.status >= 300:
                raise KubernetesError(response.status, response.data)
            yield response
        except (HTTPError, OSError, json.JSONDecodeError, client.ApiException) as error:
            is_timeout = isinstance(error, TransportTimeout) and not isinstance(error, NewConnectionError)
            error_class = KubernetesTimeout if is_timeout else RuntimeUnavailable
            raise error_class(f"Kubernetes cannot be reached: {error}") from None


def _tls_context(settings: Any, ca_file: str = "") -> ssl.SSLContext:
    """Return the TLS context for these client settings. `ca_file`, if given, overrides their CA."""
    if not ca_file:
        ca_file = (settings.ssl_ca_cert or "") if settings.verify_ssl else NO_VERIFY
    try:
        return _load_tls_context(ca_file, settings.cert_file, settings.key_file)
    except OSError as error:
        raise RuntimeUnavailable(f"A certificate for Kubernetes cannot be read: {error}") from None


@cache
def _load_tls_context(ca_file: str, certificate: str | None, key: str | None) -> ssl.SSLContext:
    """Build a TLS context by hand, since from Python 3.13 the default rejects CAs such as older EKS's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_file.lower() == NO_VERIFY:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif ca_file:
        context.load_verify_locations(ca_file)
    else:
        context.load_default_certs()
    if certificate:
        context.load_cert_chain(certificate, key)
    return context
