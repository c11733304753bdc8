"""Asks a node itself what runs on it. The API server goes on calling a dead node's pods running."""

import json
from collections.abc import Callable
from pathlib import Path

import urllib3

from environments.runtime.kubernetes import manifests
from environments.runtime.kubernetes.client import Client, Refused, accepting
from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.kubernetes.nodes import NODES
from environments.runtime.kubernetes.status import read_ref
from environments.runtime.pod import Running
from environments.runtime.spec import MAIN
from environments.runtime.workloads import RuntimeUnavailable

LOOK_S = 0.5
TIMEOUT_S = 3

Get = Callable[[str], bytes]


def running(get: Get, namespace: str) -> set[Running]:
    """/pods has the labels, and a status that came back from the API server. /runningpods/ is first-hand."""
    found = {}
    for pod in json.loads(get("/pods")).get("items") or []:
        metadata, statuses = pod["metadata"], pod.get("status", {}).get("containerStatuses", [])
        main: Manifest = next((each for each in statuses if each["name"] == MAIN), {})
        is_ours = metadata.get("namespace") == namespace and manifests.OWNER in metadata.get("labels", {})
        if is_ours and "running" in main.get("state", {}) and (ref := read_ref(pod)).role == MAIN:
            process = f"{metadata['uid']}/{main.get('restartCount', 0)}"
            found[metadata["uid"]] = Running(process, ref.owner.id, ref.generation)
    if found:
        with accepting(404, 405):  # The kubelet's debugging handlers are off.
            alive = json.loads(get("/runningpods/")).get("items") or []
            names = {
                (pod["metadata"]["uid"], each["name"])
                for pod in alive
                for each in pod["spec"]["containers"] or []
            }
            return {pod for uid, pod in found.items() if (uid, MAIN) in names}
    return set(found.values())


def directly(url: str, token_file: Path, authority: Path | None) -> Get:
    """With no `authority`, the kubelet's certificate is not checked."""
    if authority is None:
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    trust = {"ca_certs": str(authority)} if authority else {"cert_reqs": "CERT_NONE"}
    pool = urllib3.PoolManager(1, None, timeout=TIMEOUT_S, retries=False, **trust)

    def get(path: str) -> bytes:
        try:
            token = token_file.read_text().strip()  # Each time, since Kubernetes replaces it.
            answer = pool.request("GET", url + path, headers={"Authorization": f"Bearer {token}"})
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise RuntimeUnavailable(f"The kubelet cannot be reached: {error}") from None
        if answer.status != 200:
            raise Refused(answer.status, answer.data)
        return answer.data

    return get


def through_api_server(kubeconfig: str, node: str) -> Get:
    client = Client(kubeconfig)  # Its own, so that one dead node does not make the others suspect.
    return lambda path: client.call("GET", f"{NODES}/{node}/proxy{path}")


def may_proxy(client: Client) -> bool:
    question = {"spec": {"resourceAttributes": {"verb": "get", "resource": "nodes", "subresource": "proxy"}}}
    answer = client.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", question)
    return json.loads(answer)["status"]["allowed"]
