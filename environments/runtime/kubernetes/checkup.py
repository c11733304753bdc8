"""For `kimo doctor`: whether the cluster answers, and lets Kimo do all that it does."""

import json
from collections.abc import Iterator

from environments.runtime.kubernetes.client import Client, Refused, accepting
from environments.runtime.kubernetes.manifests import Site
from environments.runtime.kubernetes.nodes import NODES, read_host
from environments.runtime.workloads import RuntimeUnavailable
from kimo.core.observability.checks import Check, failed, passed, skipped, warned

REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
# As the chart grants them, and as `kubectl auth can-i` spells them.
FOR_BUILDS = {
    "pods": "create delete list",
    "pods/log": "get",
    "pods/exec": "create get",
    "secrets": "create patch",
    "networkpolicies.networking.k8s.io": "create delete list patch",
}
FOR_WORKLOADS = FOR_BUILDS | {
    "pods": "create delete list patch watch",
    "pods/resize": "patch",
    "persistentvolumeclaims": "create delete list",
    "services": "create delete patch",
    "deployments.apps": "create delete get update",
}
FOR_NODES = {"nodes": "list patch watch"}
FOR_METERS = {"nodes/pods": "get"}
INSTALL = "Install the chart in deploy/chart, as docs/install.md says."


def examine(site: Site) -> Iterator[Check]:
    client = Client(site.kubeconfig)
    try:
        checks = [_cluster(client), _permissions(client, site), *_claim(client, site)]
    except RuntimeUnavailable as outage:
        is_unknown = isinstance(outage, Refused) and outage.http_status == 401
        mend = (
            "Renew the credentials in KUBECONFIG." if is_unknown else "Check KUBECONFIG: `kubectl version`."
        )
        checks = [failed("runtime", outage.message, mend), skipped("permissions", "That needs the cluster.")]
    yield from checks


def _cluster(client: Client) -> Check:
    version = f"Kubernetes {json.loads(client.call('GET', '/version'))['gitVersion']}"
    with accepting(403):
        hosts = [read_host(node) for node in client.items(NODES)["items"]]
        usable = sum(not (host.problem or host.cordoned) for host in hosts)
        detail = f"{version}. Nodes that take new pods: {usable} of {len(hosts)}."
        mend = "See `kubectl get nodes`. `kimo nodes uncordon` opens one that is cordoned."
        return passed("runtime", detail) if usable else failed("runtime", detail, mend)
    return passed("runtime", f"{version}.")


def _permissions(client: Client, site: Site) -> Check:
    grants = {
        site.build_namespace or site.namespace: FOR_BUILDS,
        site.namespace: FOR_WORKLOADS,
        "": FOR_NODES,
    }
    lacks = [
        f"In {namespace or 'the cluster'}, Kimo may not: {', '.join(denied)}."
        for namespace, needed in grants.items()
        if (denied := _denied(client, namespace, needed))
    ]
    if lacks:
        mend = f"{INSTALL} Kimo must use its ServiceAccount and its namespaces."
        return failed("permissions", " ".join(lacks), mend)
    # In a pod, Kimo leaves that to the meter on each node.
    if site.kubeconfig and _denied(client, "", FOR_METERS):
        detail = "Kimo may not get nodes/pods, so the meters of `kimo up` see nothing."
        return warned("permissions", detail, "Give the chart accessOnly=true, unless each node has a meter.")
    return passed("permissions", f"Kimo may do all that it needs to in {site.namespace}.")


def _denied(client: Client, namespace: str, needed: dict[str, str]) -> list[str]:
    return [
        f"{verb} {resource}"
        for resource, verbs in needed.items()
        for verb in verbs.split()
        if not _is_allowed(client, namespace, verb, resource)
    ]


def _is_allowed(client: Client, namespace: str, verb: str, resource: str) -> bool:
    whole, _, part = resource.partition("/")
    name, _, group = whole.partition(".")
    wish = {"namespace": namespace, "verb": verb, "group": group, "resource": name, "subresource": part}
    return json.loads(client.call("POST", REVIEWS, {"spec": {"resourceAttributes": wish}}))["status"][
        "allowed"
    ]


def _claim(client: Client, site: Site) -> Iterator[Check]:
    claims, name = f"/api/v1/namespaces/{site.namespace}/persistentvolumeclaims", site.workspace_claim
    with accepting(403):
        found = client.items(claims, fieldSelector=f"metadata.name={name}")["items"]
        if not found:
            mend = f"{INSTALL} Or set KIMO_WORKSPACE_CLAIM and KIMO_NAMESPACE."
            yield failed("workspaces", f"There is no claim {name} in {site.namespace}.", mend)
        elif (phase := found[0]["status"]["phase"]) != "Bound":
            mend = (
                f"Unless it waits for its first pod, see `kubectl -n {site.namespace} describe pvc {name}`."
            )
            yield warned("workspaces", f"The claim {name} is {phase}.", mend)
        else:
            yield passed("workspaces", f"The claim {name} is bound.")
