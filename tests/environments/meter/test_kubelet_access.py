"""Tests of which credentials a meter shows to a kubelet, and of what it says when it cannot read one."""

import base64
import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from environments.runtime.kubernetes import kubelet_connection
from environments.runtime.kubernetes.client import KubernetesClient
from environments.runtime.kubernetes.kubelet import Kubelet
from environments.runtime.kubernetes.kubelet_connection import MeterToken
from environments.runtime.kubernetes.nodes import KubernetesNodes
from environments.runtime.workloads import RuntimeUnavailable
from tests.cluster.node import access

# The meter turns this warning off, and pytest turns it on again for each test.
pytestmark = pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")


class RecordingKubelet(BaseHTTPRequestHandler):
    """Records the credentials of each request. Each has a connection of its own."""

    def do_GET(self):
        token = self.headers["Authorization"].removeprefix("Bearer ")
        self.server.shown.append((token, bool(self.connection.getpeercert())))
        self.send_response(self.server.status), self.end_headers(), self.wfile.write(self.server.body)

    def log_message(self, *_):
        pass


class Peer:
    """A server in place of a kubelet, and a kubeconfig with a token and a client certificate."""

    def __init__(self, folder, server):
        self.folder, self.server, self.shown = folder, server, server.shown
        for name in ("cluster", "other"):
            (folder / name).mkdir(), access.make_certificate(folder / name)
        (folder / "token").write_text("meter\n")

    def present(self, name):
        """Serve the named certificate from now on, and ask callers for theirs."""
        context = access.tls_context(self.folder / name)
        context.verify_mode = ssl.CERT_OPTIONAL
        context.load_verify_locations(self.folder / "cluster/kubelet.crt")
        self.server.context = context

    def connect(self, ca_file="", **cluster):
        certificate, key = (str(self.folder / "cluster" / name) for name in ("kubelet.crt", "kubelet.key"))
        url = f"https://127.0.0.1:{self.server.server_port}"
        config = {
            "current-context": "test",
            "clusters": [
                {"name": "test", "cluster": {"server": url, "certificate-authority": certificate, **cluster}}
            ],
            "users": [
                {
                    "name": "admin",
                    "user": {"token": "admin", "client-certificate": certificate, "client-key": key},
                }
            ],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        }
        (self.folder / "kubeconfig").write_text(json.dumps(config))
        client = KubernetesClient(str(self.folder / "kubeconfig"))
        token = MeterToken(client, "kimo", str(self.folder / "token"))
        return Kubelet(client, url, ca_file=ca_file, meter_token=token, namespace="kimo")


class TlsServer(ThreadingHTTPServer):
    status, body, context = 200, b"{}", None

    def get_request(self):
        connection, address = self.socket.accept()
        return self.context.wrap_socket(connection, server_side=True), address


@pytest.fixture
def peer(tmp_path):
    with TlsServer(("127.0.0.1", 0), RecordingKubelet) as server:
        server.shown = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield Peer(tmp_path, server)
        server.shutdown()


@pytest.mark.parametrize("cluster", [{}, {"insecure-skip-tls-verify": True}])
def test_an_unverified_peer_gets_the_meters_token_and_no_client_certificate(peer, cluster):
    peer.present("other")
    kubelet = peer.connect(**cluster)

    kubelet.list_commands(), (peer.folder / "token").write_text("renewed"), kubelet.list_commands()

    assert peer.shown == [("meter", False), ("renewed", False)]


def test_a_verified_kubelet_gets_the_clients_credentials_and_must_stay_verified(peer):
    peer.present("cluster")
    (kubelet := peer.connect()).list_commands()
    peer.present("other")

    with pytest.raises(RuntimeUnavailable, match=r"does not verify.*restart the meter"):
        kubelet.list_commands()
    assert peer.shown == [("admin", True)]


def test_a_ca_file_is_strict(peer):
    ca_file = str(peer.folder / "other/kubelet.crt")
    peer.present("cluster")
    with pytest.raises(RuntimeUnavailable, match=r"does not verify.*KIMO_KUBELET_CA"):
        peer.connect(ca_file).list_commands()
    assert peer.shown == []

    peer.present("other"), peer.connect(ca_file).list_commands()
    assert peer.shown == [("admin", True)]


@pytest.mark.parametrize(
    ("token", "status", "body", "words"),
    [
        ("meter", 403, b"Forbidden", "403 for /pods: Forbidden.*nodes/pods"),
        ("meter", 200, b"<html>", "not a JSON object"),
        ("two\nlines", 200, b"{}", "must hold one token"),
    ],
)
def test_a_failure_is_explained(peer, token, status, body, words):
    peer.present("other"), (peer.folder / "token").write_text(token)
    peer.server.status, peer.server.body = status, body

    with pytest.raises(RuntimeUnavailable, match=words):
        peer.connect().list_commands()


@pytest.fixture
def namespace(stand_in, kubernetes_runtime):
    return kubernetes_runtime.namespace


def connect_to_node(kubeconfig, namespace):
    client = KubernetesClient(str(kubeconfig))
    url, token = KubernetesNodes(client).kubelet_urls()["node-1"], MeterToken(client, namespace)
    return Kubelet(client, url, ca_file="", meter_token=token, namespace=namespace)


@contextmanager
def new_callers(cluster):
    """Yield a set, which afterwards has the users whose tokens node-1 was first sent during the block."""
    (path := cluster.folder / "nodes/node-1/callers").touch()
    callers, known = set(), len(path.read_text().split())
    yield callers
    callers.update(path.read_text().split()[known:])


def test_a_self_signed_kubelet_is_read_as_the_meters_account_whatever_the_kubeconfig(stand_in, namespace):
    with new_callers(stand_in) as callers:
        for kubeconfig in (namespace.kubeconfig, stand_in.kubeconfig):
            assert connect_to_node(kubeconfig, namespace.name).list_commands().date

    assert f"system:serviceaccount:{namespace.name}:kimo-meter" in callers
    assert all(name.endswith("-meter") for name in callers)


def test_without_the_meters_account_nothing_is_sent_and_the_remedy_is_named(stand_in, namespace):
    with new_callers(stand_in) as callers, pytest.raises(RuntimeUnavailable, match="Upgrade Kimo's chart"):
        connect_to_node(stand_in.kubeconfig, "default").list_commands()

    assert all(name.endswith("-meter") for name in callers)


def test_the_meters_token_is_short_lived_and_an_outage_does_not_end_it_early(namespace, monkeypatch):
    client = KubernetesClient(str(namespace.kubeconfig))
    token = MeterToken(client, namespace.name)
    first = token.read()
    claims = json.loads(base64.urlsafe_b64decode(first.split(".")[1] + "=="))
    assert (claims["exp"] - claims["iat"], token.read()) == (600, first)

    monkeypatch.setattr(kubelet_connection, "RENEW_AFTER_S", 0)
    assert (second := token.read()) != first

    def fail(*_):
        raise RuntimeUnavailable("Kubernetes cannot be reached")

    monkeypatch.setattr(client, "call", fail)
    assert token.read() == second
    monkeypatch.setattr(kubelet_connection, "TOKEN_LIFETIME_S", 0)
    with pytest.raises(RuntimeUnavailable):
        token.read()


def test_a_token_that_is_unknown_or_has_no_permission_is_refused(namespace, tmp_path):
    client = KubernetesClient(str(namespace.kubeconfig))
    url, token = (
        KubernetesNodes(client).kubelet_urls()["node-1"],
        MeterToken(client, "", str(tmp_path / "token")),
    )
    kubelet = Kubelet(client, url, ca_file="", meter_token=token, namespace=namespace.name)

    for content, status in [("made-up", 401), (namespace.cluster.token("default", "default"), 403)]:
        (tmp_path / "token").write_text(content)
        with pytest.raises(RuntimeUnavailable, match=f"answered {status}"):
            kubelet.list_commands()
