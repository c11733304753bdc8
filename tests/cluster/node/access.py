"""The kubelet's own certificate, and its check of who calls it."""

import ssl
import subprocess
import time
from contextlib import suppress

from aiohttp import ClientError, web

# A kubelet's defaults for how long it remembers the API server's answers.
TOKEN_CACHE_S, ALLOWED_CACHE_S, DENIED_CACHE_S = 120, 300, 30


def make_certificate(folder, *options):
    """Write kubelet.crt and kubelet.key. The certificate is self-signed unless `options` name a CA."""
    key = (
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-keyout",
        folder / "kubelet.key",
    )
    subject = ("-subj", "/CN=kubelet", "-addext", "subjectAltName=IP:127.0.0.1")
    command = ["openssl", "req", "-x509", *key, *subject, *options, "-out", folder / "kubelet.crt"]
    subprocess.run(command, check=True, capture_output=True)


def tls_context(folder):
    """Return a server's context with the certificate in `folder`, after making one if there is none."""
    if not (folder / "kubelet.crt").exists():
        make_certificate(folder)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(folder / "kubelet.crt", folder / "kubelet.key")
    return context


class Access:
    """Asks the API server about each bearer token. The node's file `callers` lists whose they were."""

    def __init__(self, node):
        self.node, self._reviews = node, {}

    def guard(self, subresource, handler):
        """Return a handler that needs the permission to get nodes/`subresource`, or nodes/proxy."""

        async def guarded(request):
            user = await self._authenticate(request.headers.get("Authorization", "").removeprefix("Bearer "))
            if not (await self._allows(user, subresource) or await self._allows(user, "proxy")):
                asked = f"verb=get, resource=nodes, subresource(s)=[{subresource} proxy]"
                raise web.HTTPForbidden(text=f"Forbidden (user={user['username']}, {asked})")
            return await handler(request)

        return guarded

    async def _authenticate(self, token):
        """Return the user whose token this is. Raises HTTPUnauthorized."""
        if token and self._is_stale(token):
            status = await self._review("authentication.k8s.io/v1/tokenreviews", {"token": token})
            user = status["user"] if status.get("authenticated") else None
            self._reviews[token] = time.monotonic() + TOKEN_CACHE_S, user
            with (self.node.folder / "callers").open("a") as callers:
                print(user["username"] if user else "unknown", file=callers)
        if not (token and (user := self._reviews[token][1])):
            raise web.HTTPUnauthorized(text="Unauthorized")
        return user

    async def _allows(self, user, subresource):
        if self._is_stale(key := (user["username"], subresource)):
            asked = {"verb": "get", "resource": "nodes", "subresource": subresource, "name": self.node.name}
            spec = {"user": user["username"], "groups": user.get("groups", []), "resourceAttributes": asked}
            allowed = (await self._review("authorization.k8s.io/v1/subjectaccessreviews", spec))["allowed"]
            self._reviews[key] = time.monotonic() + (ALLOWED_CACHE_S if allowed else DENIED_CACHE_S), allowed
        return self._reviews[key][1]

    def _is_stale(self, key):
        return key not in self._reviews or self._reviews[key][0] < time.monotonic()

    async def _review(self, collection, spec):
        """Return the status of a new review. Raises HTTPInternalServerError if there is no answer."""
        with suppress(ClientError):
            if review := await self.node.api.call("POST", f"/apis/{collection}", {"spec": spec}):
                return review["status"]
        raise web.HTTPInternalServerError(text="The API server does not answer")
