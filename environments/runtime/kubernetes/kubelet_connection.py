"""Sends requests to a kubelet, with credentials that depend on whether its certificate can be verified.

Many clusters leave that certificate self-signed. Whoever answers at such a kubelet's address could keep what
it is sent, so it gets only a token that expires soon and can do nothing but read kubelets.
"""

import json
import ssl
import threading
import time
from functools import cache
from pathlib import Path

import urllib3
from urllib3 import BaseHTTPResponse

from environments.runtime.kubernetes.client import KubernetesClient, KubernetesError
from environments.runtime.workloads import RuntimeUnavailable

METER_ACCOUNT = "kimo-meter"
TOKEN_LIFETIME_S = 600  # The API server grants none shorter.
RENEW_AFTER_S = TOKEN_LIFETIME_S / 2
REFUSAL_REMEDIES = {
    401: "The kubelet must accept ServiceAccount tokens, and reach the API server to check them.",
    403: "A meter needs Kubernetes 1.33 or later, and the permission to get nodes/pods and nodes/stats.",
}


class CertificateRejected(RuntimeUnavailable):
    """The kubelet's certificate did not verify, so nothing was sent to it."""


class KubeletError(RuntimeUnavailable):
    """The kubelet answered with an error status."""

    def __init__(self, path: str, response: BaseHTTPResponse) -> None:
        self.http_status, detail = response.status, response.data[:300].decode(errors="replace").strip()
        remedy = REFUSAL_REMEDIES.get(response.status, "")
        super().__init__(f"The kubelet answered {response.status} for {path}: {detail}. {remedy}".strip())


class MeterToken:
    """The token for unverified kubelets: the content of `path`, or with no path, one of METER_ACCOUNT."""

    def __init__(self, client: KubernetesClient, namespace: str, path: str = "") -> None:
        self._client, self._namespace, self._path = client, namespace, path
        self._token, self._requested_at, self._lock = "", 0.0, threading.Lock()

    def read(self) -> str:
        """Return the token, after renewing it if it is old. Raises RuntimeUnavailable if there is none."""
        if self._path:
            return self._read_file()
        with self._lock:
            now = time.monotonic()
            if not self._token or now - self._requested_at > RENEW_AFTER_S:
                try:
                    self._token, self._requested_at = self._request(), now
                except RuntimeUnavailable:
                    if not self._token or now - self._requested_at > TOKEN_LIFETIME_S:
                        raise
            return self._token

    def discard(self) -> None:
        """Forget a token that a kubelet has rejected, as it does once the ServiceAccount is replaced."""
        with self._lock:
            self._token = ""

    def _read_file(self) -> str:
        """Return the file's token. It is read each time, because the kubelet renews a projected one."""
        try:
            token = Path(self._path).read_bytes().strip().decode("ascii", errors="replace")
        except OSError as error:
            raise RuntimeUnavailable(f"KIMO_KUBELET_TOKEN_FILE cannot be read: {error}") from None
        if not (token and token.isascii() and token.isprintable()):
            raise RuntimeUnavailable("KIMO_KUBELET_TOKEN_FILE must hold one token, and nothing else.")
        return token

    def _request(self) -> str:
        """Return a new token of METER_ACCOUNT from the API server. Raises RuntimeUnavailable."""
        path = f"/api/v1/namespaces/{self._namespace}/serviceaccounts/{METER_ACCOUNT}/token"
        try:
            answer = self._client.call("POST", path, {"spec": {"expirationSeconds": TOKEN_LIFETIME_S}})
        except KubernetesError as error:
            if error.http_status not in (403, 404):
                raise
            raise RuntimeUnavailable(
                "The kubelet's certificate cannot be verified, so the meter needs a token of the "
                f"ServiceAccount {METER_ACCOUNT}, and cannot get one: {error.detail}. "
                "Upgrade Kimo's chart, or set KIMO_KUBELET_TOKEN_FILE or KIMO_KUBELET_CA."
            ) from None
        return json.loads(answer)["status"]["token"]


class KubeletConnection:
    """The connections to one kubelet.

    It gets the client's own credentials only if `ca_file`, or else the cluster's CA, has signed its
    certificate. Otherwise it gets `meter_token`, unless there is a `ca_file` or it has verified before.
    """

    def __init__(self, client: KubernetesClient, ca_file: str, meter_token: MeterToken) -> None:
        self._client, self._ca_file, self._meter_token = client, ca_file, meter_token
        self._pools = urllib3.PoolManager(2, maxsize=3, retries=False)  # One connection for each caller.
        self._verified_url = self._unverified_url = ""

    def get(self, url: str, path: str, timeout_s: float) -> BaseHTTPResponse:
        """Return the kubelet's response of 200 for that path. Raises RuntimeUnavailable."""
        tls = self._client.tls_context(self._ca_file)
        if tls.verify_mode == ssl.CERT_REQUIRED and url != self._unverified_url:
            try:
                response = self._send(url, path, timeout_s, tls, self._client.auth_headers())
            except CertificateRejected:
                if self._ca_file or url == self._verified_url:
                    raise
            else:
                self._verified_url = url
                return response
        self._unverified_url = ""  # After a failure, the next call tries to verify again.
        response = self._get_unverified(url, path, timeout_s)
        self._unverified_url = url
        return response

    def _get_unverified(self, url: str, path: str, timeout_s: float) -> BaseHTTPResponse:
        """Return the response to a request that carries the meter's token and no client certificate."""
        headers = {"Authorization": f"Bearer {self._meter_token.read()}"}
        try:
            return self._send(url, path, timeout_s, _unverified_context(), headers)
        except KubeletError as error:
            if error.http_status == 401:
                self._meter_token.discard()
            raise

    def _send(
        self, url: str, path: str, timeout_s: float, tls: ssl.SSLContext, headers: dict[str, str]
    ) -> BaseHTTPResponse:
        """Return the response of 200. Raises CertificateRejected, KubeletError or RuntimeUnavailable."""
        try:
            # Each context has a pool of its own, so no request takes a connection that the other has made.
            pool = self._pools.connection_from_url(url, {"ssl_context": tls, "cert_reqs": tls.verify_mode})
            response = pool.request("GET", path, headers=headers, timeout=timeout_s)
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            if error.args and isinstance(cause := error.args[0], ssl.SSLCertVerificationError):
                raise CertificateRejected(self._explain_rejection(url, cause)) from None
            raise RuntimeUnavailable(f"The kubelet at {url} cannot be reached: {error}") from None
        if response.status != 200:
            raise KubeletError(path, response)
        return response

    def _explain_rejection(self, url: str, cause: ssl.SSLCertVerificationError) -> str:
        """Return a message on a certificate that had to verify and did not, with what to do about it."""
        remedy = (
            "Correct or unset KIMO_KUBELET_CA."
            if self._ca_file
            else "It did before. If that change is intended, restart the meter."
        )
        detail = cause.verify_message.rstrip(".")
        return f"The certificate of the kubelet at {url} does not verify: {detail}. {remedy}"


@cache
def _unverified_context() -> ssl.SSLContext:
    """Return a TLS context that accepts any certificate, and has none of its own."""
    urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
