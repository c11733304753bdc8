"""The checks of `kimo doctor` on Kubernetes: the cluster answers, and grants all that Kimo needs."""

import json
from collections.abc import Iterator

from environments.runtime.kubernetes.client import Client, Refused, ignore_status
from environments.runtime.kubernetes.manifests import Site
from environments.runtime.kubernetes.nodes import NODES, read_node
from environments.runtime.workloads import RuntimeUnavailable
from kimo.core.observability.checks import Check, failed, passed, skipped, warned

ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
# The verbs that the chart grants on each resource, spelled as for `kubectl auth can-i`.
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
INSTALL_CHART = "Install the chart in deploy/chart, as docs/install.md says."


def check_cluster(config: Site) -> Iterator[Check]:
    """Yield the checks of the nodes, the permissions and the workspaces' claim, or a failure in an outage."""
    client = Client(config.kubeconfig)
    try:
        yield from [_check_nodes(client), _check_permissions(client, config), *_check_claim(client, config)]
    except RuntimeUnavailable as error:
        is_401 = isinstance(error, Refused) and error.http_status == 401
        fix = "Renew the credentials in KUBECONFIG." if is_401 else "Check KUBECONFIG: `kubectl version`."
        yield failed("runtime", error.message, fix)
        yield skipped("permissions", "That needs the cluster.")


def _check_nodes(client: Client) -> Check:
    """Check that some node takes new pods. If Kimo may not list nodes, pass with only the version."""
    version = f"Kubernetes {json.loads(client.call('GET', '/version'))['gitVersion']}"
    with ignore_status(403):
        nodes = [read_node(node) for node in client.items(NODES)["items"]]
        usable = sum(not (node.problem or node.cordoned) for node in nodes)
        detail = f"{version}. Nodes that take new pods: {usable} of {len(nodes)}."
        fix = "See `kubectl get nodes`. `kimo nodes uncordon` opens one that is cordoned."
        return passed("runtime", detail) if usable else failed("runtime", detail, fix)
    return passed("runtime", f"{version}.")


def _check_permissions(client: Client, config: Site) -> Check:
    """Check that Kimo has each permission that it needs. One that only the meter needs is a warning."""
    grants = {config.build_namespace: FOR_BUILDS} if config.build_namespace else {}
    grants |= {config.namespace: FOR_WORKLOADS, "": FOR_NODES}
    problems = [
        f"In {namespace or 'the cluster'}, Kimo may not: {', '.join(denied)}."
        for namespace, needed in grants.items()
        if (denied := list(_find_denied(client, namespace, needed)))
    ]
    if problems:
        fix = f"{INSTALL_CHART} Kimo must use its ServiceAccount and its namespaces."
        return failed("permissions", " ".join(problems), fix)
    # With no kubeconfig Kimo runs in a pod, and each node has a meter with its own permissions.
    if config.kubeconfig and any(_find_denied(client, "", FOR_METERS)):
        detail = "Kimo may not get nodes/pods, so the meters of `kimo up` see nothing."
        return warned("permissions", detail, "Give the chart accessOnly=true, unless each node has a meter.")
    return passed("permissions", f"Kimo may do all that it needs to in {config.namespace}.")


def _find_denied(client: Client, namespace: str, needed: dict[str, str]) -> Iterator[str]:
    """Ask the API server about each needed permission, and yield "verb resource" for each that is denied."""
    for resource, verbs in needed.items():
        qualified_name, _, subresource = resource.partition("/")
        name, _, group = qualified_name.partition(".")
        target = {"namespace": namespace, "group": group, "resource": name, "subresource": subresource}
        for verb in verbs.split():
            review = {"spec": {"resourceAttributes": target | {"verb": verb}}}
            if not json.loads(client.call("POST", ACCESS_REVIEWS, review))["status"]["allowed"]:
                yield f"{verb} {resource}"


def _check_claim(client: Client, config: Site) -> Iterator[Check]:
    """Yield a check that the workspaces' claim is bound, or nothing if Kimo may not list claims."""
    namespace, name = config.namespace, config.workspace_claim
    with ignore_status(403):
        claims = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims"
        if not (found := client.items(claims, fieldSelector=f"metadata.name={name}")["items"]):
            fix = f"{INSTALL_CHART} Or set KIMO_WORKSPACE_CLAIM and KIMO_NAMESPACE."
            yield failed("workspaces", f"There is no claim {name} in {namespace}.", fix)
        elif (phase := found[0]["status"]["phase"]) != "Bound":
            fix = f"Unless it waits for its first pod, see `kubectl -n {namespace} describe pvc {name}`."
            yield warned("workspaces", f"The claim {name} is {phase}.", fix)
        else:
            yield passed("workspaces", f"The claim {name} is bound.")
