"""The checks of `kimo doctor` on Kubernetes: the cluster answers, and grants all that Kimo needs."""

import json
from collections.abc import Iterator

from environments.runtime.kubernetes.client import KubernetesClient, KubernetesError, ignore_status
from environments.runtime.kubernetes.manifests import ClusterConfig
from environments.runtime.kubernetes.nodes import NODES, read_node
from environments.runtime.workloads import RuntimeUnavailable
from kimo.core.observability.checks import Check, failed, passed, skipped, warned

ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
# The verbs that the chart grants on each resource, spelled as for `kubectl auth can-i`.
BUILD_PERMISSIONS = {
    "pods": "create delete list",
    "events": "list",
    "pods/log": "get",
    "pods/exec": "create get",
    "secrets": "create patch",
    "networkpolicies.networking.k8s.io": "create delete list patch",
}
WORKLOAD_PERMISSIONS = BUILD_PERMISSIONS | {
    "pods": "create delete list patch watch",
    "pods/resize": "patch",
    "pods/ephemeralcontainers": "patch",
    "persistentvolumeclaims": "create delete list",
    "services": "create delete patch",
    "deployments.apps": "create delete get update",
}
NODE_PERMISSIONS = {"nodes": "list patch watch"}
METER_PERMISSIONS = {"nodes/pods": "get"}
STATS_PERMISSIONS = {"nodes/stats": "get"}
INSTALL_CHART = "Install the chart in deploy/chart, as docs/getting-started/install-on-kubernetes.md says."


def check_cluster(config: ClusterConfig) -> Iterator[Check]:
    """Yield the checks of the nodes, the permissions and the workspaces' claim, or a failure in an outage."""
    client = KubernetesClient(config.kubeconfig)
    try:
        yield from [_check_nodes(client), _check_permissions(client, config), *_check_claim(client, config)]
    except RuntimeUnavailable as error:
        is_401 = isinstance(error, KubernetesError) and error.http_status == 401
        fix = "Renew the credentials in KUBECONFIG." if is_401 else "Check KUBECONFIG: `kubectl version`."
        yield failed("runtime", error.message, fix)
        yield skipped("permissions", "That needs the cluster.")


def _check_nodes(client: KubernetesClient) -> Check:
    """Check that some node takes new pods. If Kimo may not list nodes, pass with only the version."""
    version = f"Kubernetes {json.loads(client.call('GET', '/version'))['gitVersion']}"
    with ignore_status(403):
        nodes = [read_node(node) for node in client.list_objects(NODES)["items"]]
        usable = sum(not (node.problem or node.cordoned) for node in nodes)
        detail = f"{version}. Nodes that take new pods: {usable} of {len(nodes)}."
        fix = "See `kubectl get nodes`. `kimo nodes uncordon` opens one that is cordoned."
        return passed("runtime", detail) if usable else failed("runtime", detail, fix)
    return passed("runtime", f"{version}.")


def _check_permissions(client: KubernetesClient, config: ClusterConfig) -> Check:
    """Check that Kimo has each permission that it needs. One that only the meter needs is a warning."""
    grants = {config.build_namespace: BUILD_PERMISSIONS} if config.build_namespace else {}
    grants |= {config.namespace: WORKLOAD_PERMISSIONS, "": NODE_PERMISSIONS}
    problems = [
        f"In {namespace or 'the cluster'}, Kimo may not: {', '.join(denied)}."
        for namespace, needed in grants.items()
        if (denied := list(_find_denied(client, namespace, needed)))
    ]
    if problems:
        fix = f"{INSTALL_CHART} Kimo must use its ServiceAccount and its namespaces."
        return failed("permissions", " ".join(problems), fix)
    # With no kubeconfig Kimo runs in a pod, and each node has a meter with its own permissions.
    fix = "Give the chart accessOnly=true, unless each node has a meter."
    if config.kubeconfig and any(_find_denied(client, "", METER_PERMISSIONS)):
        detail = "Kimo may not get nodes/pods, so the meters of `kimo up` see nothing."
        return warned("permissions", detail, fix)
    if config.kubeconfig and any(_find_denied(client, "", STATS_PERMISSIONS)):
        detail = "Kimo may not get nodes/stats, so `kimo up` shows no resource usage, and charges late."
        return warned("permissions", detail, fix)
    return passed("permissions", f"Kimo may do all that it needs to in {config.namespace}.")


def _find_denied(client: KubernetesClient, namespace: str, needed: dict[str, str]) -> Iterator[str]:
    """Ask the API server about each needed permission, and yield "verb resource" for each that is denied."""
    for resource, verbs in needed.items():
        qualified_name, _, subresource = resource.partition("/")
        name, _, group = qualified_name.partition(".")
        target = {"namespace": namespace, "group": group, "resource": name, "subresource": subresource}
        for verb in verbs.split():
            review = {"spec": {"resourceAttributes": target | {"verb": verb}}}
            if not json.loads(client.call("POST", ACCESS_REVIEWS, review))["status"]["allowed"]:
                yield f"{verb} {resource}"


def _check_claim(client: KubernetesClient, config: ClusterConfig) -> Iterator[Check]:
    """Yield a check that the workspaces' claim is bound, or nothing if there is none or it is hidden."""
    namespace, name = config.namespace, config.workspace_claim
    if not name:
        return
    with ignore_status(403):
        claims = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims"
        if not (found := client.list_objects(claims, fieldSelector=f"metadata.name={name}")["items"]):
            fix = f"{INSTALL_CHART} Or set KIMO_WORKSPACE_CLAIM and KIMO_NAMESPACE."
            yield failed("workspaces", f"There is no claim {name} in {namespace}.", fix)
        elif (phase := found[0]["status"]["phase"]) != "Bound":
            fix = f"Unless it waits for its first pod, see `kubectl -n {namespace} describe pvc {name}`."
            yield warned("workspaces", f"The claim {name} is {phase}.", fix)
        else:
            yield passed("workspaces", f"The claim {name} is bound.")
