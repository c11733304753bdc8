"""The official client, used for its credentials and transport.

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
from urllib3.exceptions import TimeoutError as Silence
from yaml import YAMLError

from environments.runtime.workloads import Declined, Rejected, RuntimeUnavailable

CONNECT_TIMEOUT_S = 3
READ_TIMEOUT_S = 8
SUSPECT_FOR_S = 15
# The server ends each watch before the client's read would time out, so silence means a dead connection.
WATCH_S = 5
# A followed log has no keep-alive, so a silent one is opened again in case its connection has died.
LOG_SILENCE_S = 60
JSON = "application/json"
# Other answers of 403 (a full quota, a missing permission) are the operator's to mend, and pass.
LASTING_403 = ("violates PodSecurity", "RuntimeClass", "usage per ", "denied")
NO_NODE_PORT = "range is full"
UNCHECKED = "none"


class TimedOut(RuntimeUnavailable):
    pass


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


@contextmanager
def naming_refusals() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        is_lasting = refusal.http_status == 403 and any(words in refusal.detail for words in LASTING_403)
        if is_lasting or refusal.http_status in (400, 413, 422):
            raise Rejected(refusal.detail) from None
        if refusal.http_status == 403 or NO_NODE_PORT in refusal.detail:
            raise Declined(refusal.detail) from None
        raise


class Client:
    def __init__(self, kubeconfig: str) -> None:
        self.kubeconfig = kubeconfig
        self._suspect_until = 0.0
        self._scout = threading.Lock()

    @cached_property
    def _api(self) -> Any:
        settings = client.Configuration()
        try:
            if self.kubeconfig:
                config.load_kube_config(self.kubeconfig, client_configuration=settings, persist_config=False)
            else:
                config.load_incluster_config(client_configuration=settings)
        except (config.ConfigException, OSError, YAMLError) as error:
            raise RuntimeUnavailable(f"No credentials for Kubernetes. Set KUBECONFIG. ({error})") from None
        settings.retries, settings.connection_pool_maxsize = False, 16
        settings.keep_alive = True  # A load balancer drops an idle connection without a word.
        api = client.ApiClient(settings)
        files = dict.fromkeys(["ca_certs", "cert_file", "key_file"])  # The context has them.
        api.rest_client.pool_manager.connection_pool_kw |= files | {"ssl_context": _tls(settings)}
        return api

    def call(self, method: str, path: str, body: Any = None, **query: Any) -> bytes:
        return self._read(method, path, body, query)

    def apply(self, path: str, manifest: Any) -> bytes:
        query = {"fieldManager": "kimo", "force": "true"}
        return self._read("PATCH", path, manifest, query, "application/apply-patch+yaml")

    def merge(self, path: str, patch: Any) -> bytes:
        return self._read("PATCH", path, patch, {}, "application/merge-patch+json")

    def merge_by_name(self, path: str, patch: Any) -> bytes:
        return self._read("PATCH", path, patch, {}, "application/strategic-merge-patch+json")

    def items(self, collection: str, **query: str) -> Any:
        return json.loads(self.call("GET", collection, **query))

    def follow(self, collection: str, version: str, **selectors: str) -> Iterator[tuple[Any, bool] | None]:
        """Each object that changes after that version, and whether it is gone. None says: still there."""
        query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": WATCH_S, **selectors}
        while True:
            for event in self._stream(collection, resourceVersion=version, **query):
                item = event["object"]
                if event["type"] == "ERROR":
                    raise Refused(item.get("code", 500), json.dumps(item).encode())
                version = item["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    yield item, event["type"] == "DELETED"
            yield None

    async def follow_log(self, path: str, **query: Any) -> AsyncGenerator[bytes, None]:
        """Yield a container's log as it comes, holding no thread, and a newline once the container has ended.

        It stops early after LOG_SILENCE_S with no output, and yields nothing if the container has not run.
        """
        import aiohttp  # Late, since most processes never need it.

        headers, settings = await asyncio.to_thread(self.credentials), self._api.configuration
        timeout = aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S, sock_read=LOG_SILENCE_S)
        try:
            async with (
                aiohttp.ClientSession(headers=headers, timeout=timeout) as session,
                session.get(
                    f"{settings.host}{path}?follow=true&{urlencode(query)}",
                    ssl=self.tls(),
                    server_hostname=settings.tls_server_name,
                ) as response,
            ):
                if response.ok:
                    async for chunk in response.content.iter_any():
                        yield chunk
                    yield b"\n"
                elif response.status not in (400, 404):
                    raise Refused(response.status, await response.read())
        except aiohttp.SocketTimeoutError:
            return
        except aiohttp.ClientError as error:
            raise RuntimeUnavailable(f"Kubernetes cannot be reached: {error}") from None

    def credentials(self) -> dict[str, str]:
        """Headers, as they are now, for a connection that the client does not make."""
        _, _, headers, *_ = self._api.param_serialize("GET", "/", auth_settings=["BearerToken"])
        return {name: value for name, value in headers.items() if name.lower() == "authorization"}

    def tls(self, authority: str = "") -> ssl.SSLContext:
        """For such a connection. `authority` is a file, or UNCHECKED. If empty, it is the cluster's."""
        return _tls(self._api.configuration, authority)

    @contextmanager
    def socket(self, path: str, query: list[tuple[str, str]], protocol: str) -> Iterator[websocket.WebSocket]:
        """Not through `kubernetes.stream`, which patches a shared client, and has no time-out."""
        settings = self._api.configuration
        try:
            connection = websocket.create_connection(
                f"ws{settings.host.removeprefix('http')}{path}?{urlencode(query)}",
                timeout=READ_TIMEOUT_S,
                header=self.credentials(),
                subprotocols=[protocol],
                suppress_origin=True,
                sslopt={"context": self.tls(), "server_hostname": settings.tls_server_name},
                http_no_proxy=["*"],
            )
            try:
                yield connection
            finally:
                connection.shutdown()
        except websocket.WebSocketBadStatusException as error:
            raise Refused(error.status_code, error.resp_body or b"") from None
        except (websocket.WebSocketException, OSError) as error:
            raise RuntimeUnavailable(f"Kubernetes cannot be reached: {error}") from None

    def _stream(self, path: str, **query: Any) -> Iterator[Any]:
        with self._open("GET", path, None, query) as response:
            try:
                yield from map(json.loads, response)
            except BaseException:
                response.close()  # Half read, the connection is of no use to the next call.
                raise

    def _read(
        self, method: str, path: str, body: Any, query: dict[str, Any], content_type: str = JSON
    ) -> bytes:
        is_relayed = path.endswith("/log")  # From a node, so a time-out says nothing of the API server.
        care = nullcontext() if is_relayed else self._sparingly()
        with care, self._open(method, path, body, query, content_type) as response:
            return response.data

    @contextmanager
    def _sparingly(self) -> Iterator[None]:
        """After a time-out, one call at a time finds out whether it is back, or all threads would hang."""
        is_suspect = time.monotonic() < self._suspect_until
        if is_suspect and not self._scout.acquire(timeout=0.1):
            raise RuntimeUnavailable("Kubernetes cannot be reached: it has stopped answering.")
        try:
            yield
            self._suspect_until = 0
        except TimedOut:
            self._suspect_until = time.monotonic() + SUSPECT_FOR_S
            raise
        finally:
            if is_suspect:
                self._scout.release()

    @contextmanager
    def _open(
        self, method: str, path: str, body: Any, query: dict[str, Any], content_type: str = JSON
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
            is_silent = isinstance(error, Silence) and not isinstance(error, NewConnectionError)
            raise (TimedOut if is_silent else RuntimeUnavailable)(
                f"Kubernetes cannot be reached: {error}"
            ) from None


def _tls(settings: Any, authority: str = "") -> ssl.SSLContext:
    if not authority:
        authority = (settings.ssl_ca_cert or "") if settings.verify_ssl else UNCHECKED
    try:
        return _context(authority, settings.cert_file, settings.key_file)
    except OSError as error:
        raise RuntimeUnavailable(f"A certificate for Kubernetes cannot be read: {error}") from None


@cache
def _context(authority: str, certificate: str | None, key: str | None) -> ssl.SSLContext:
    """Not the default one, which from Python 3.13 refuses some clusters' authorities, as of older EKS."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if authority.lower() == UNCHECKED:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif authority:
        context.load_verify_locations(authority)
    else:
        context.load_default_certs()
    if certificate:
        context.load_cert_chain(certificate, key)
    return context
