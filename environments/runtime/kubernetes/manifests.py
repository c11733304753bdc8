"""Pure functions that turn a spec into Kubernetes objects."""

import base64
from dataclasses import dataclass
from ipaddress import ip_network

from environments.runtime import egress
from environments.runtime.egress import Egress
from environments.runtime.kubernetes import accounts, containers, image_volumes, mount_points, pod_egress
from environments.runtime.kubernetes.containers import Manifest, drop_empty
from environments.runtime.logins import docker_config
from environments.runtime.pod import Pod
from environments.runtime.spec import USER_ID, DebugContainer, Owner, PodRef, PodSpec, registry_of

INSTALLATION = "kimo.dev/installation"
KIND = "kimo.dev/kind"
OWNER = "kimo.dev/owner"
PROJECT = "kimo.dev/project"
ROLE = "kimo.dev/role"
GENERATION = "kimo.dev/generation"
PORT_NAMES = "kimo.dev/port-names"
AWAITED_SNAPSHOT = "kimo.dev/awaits"
PASSWD = "kimo.dev/passwd"
ALLOWS_EXEC = "kimo.dev/allows-exec"
GATE = "kimo.dev/still-wanted"
NODE_FAILURE_TAINTS = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")
EARLY_PASS = "kimo.dev/early-pass"
NETWORK_POLICY = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy"}
# Karpenter evicts even a pod that nothing will replace, to pack nodes more tightly.
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"


@dataclass(frozen=True)
class ClusterConfig:
    """The settings of this installation and its cluster."""

    installation: str
    namespace: str
    workspace_claim: str
    """Empty if there is none."""
    helper_image: str
    gateway_namespace: str = ""
    gateway_networks: tuple[str, ...] = ()
    cluster_networks: tuple[str, ...] = ()
    dns_networks: tuple[str, ...] = ()
    egress_address: str = ""
    """Where pods reach the egress filter, if there is one. A name is resolved before a manifest is made."""
    runtime_class: str = ""
    volume_class: str = ""
    build_namespace: str = ""
    build_runtime_class: str = ""
    user_namespaces: bool = True
    """Whether builders get one, unless they have a RuntimeClass."""
    evict_after_s: int = 30
    kubeconfig: str = ""


def labels(ref: PodRef, config: ClusterConfig) -> dict[str, str]:
    return {
        "app.kubernetes.io/managed-by": "kimo",
        INSTALLATION: config.installation,
        KIND: ref.owner.kind,
        OWNER: ref.owner.id,
        ROLE: ref.role,
    }


def pod_name(ref: PodRef) -> str:
    """Return the name of a pod that belongs to no Deployment.

    AWS's network policy agent takes pods whose names differ only after the last hyphen for replicas, and
    gives each the policies of all. The suffix keeps the owner's id and the role out of that part.
    """
    return f"{ref.name}-0"


def pod(spec: PodSpec, config: ClusterConfig, policy_uid: str = "") -> Manifest:
    """Return the manifest of the spec's pod. It mounts the Secrets that `secrets` returns.

    The NetworkPolicy with that uid owns it, since EKS supports policies only for pods that have an owner.
    """
    init = spec.init_container
    claims = {
        containers.volume_name(mount): claim_name(mount.volume) if mount.volume else config.workspace_claim
        for mount in spec.mounts
    }
    if spec.store_path:
        own = spec.store_volume
        claims[containers.STORE] = claim_name(own) if own else config.workspace_claim
    volumes: list[Manifest] = [
        {"name": name, "persistentVolumeClaim": {"claimName": claim}} for name, claim in claims.items()
    ]
    if spec.scratch is not None and not spec.store_path:
        volumes.append({"name": containers.SCRATCH, "emptyDir": {}})
    if spec.allows_debugging:
        volumes.append({"name": containers.DEBUG, "emptyDir": {}})
    if spec.files or spec.scratch or spec.secret_file or init:
        volumes.append({"name": "files", "secret": {"secretName": f"{spec.ref.name}-files"}})
    if passwd := containers.passwd_of(spec):  # From an annotation, which unlike a Secret costs no call.
        item = {"path": "passwd", "fieldRef": {"fieldPath": f"metadata.annotations['{PASSWD}']"}}
        volumes.append({"name": containers.ACCOUNT, "downwardAPI": {"items": [item]}})
    elif accounts.inspects_image(spec):
        volumes.append({"name": containers.ACCOUNT, "emptyDir": {}})
    if image_volumes.programs_to_prepare(spec):
        volumes.append({"name": containers.TOOLS, "emptyDir": {}})
    optional = {
        "initContainers": _init_containers(spec, config),
        "volumes": volumes,
        "schedulingGates": spec.gated and [{"name": GATE}],
        "runtimeClassName": _runtime_class(spec, config),
        "imagePullSecrets": spec.registry_login and [{"name": f"{spec.ref.name}-registry"}],
    }
    # A node port leads to a pod only once its kubelet reports it ready.
    may_pass_early = spec.probe and not any(port.public for port in spec.ports)
    annotations = {
        AWAITED_SNAPSHOT: init and init.awaited_snapshot,
        PASSWD: passwd,
        ALLOWS_EXEC: spec.allows_exec and spec.allows_debugging and "true",
        DO_NOT_DISRUPT: not spec.restart and "true",
        EARLY_PASS: may_pass_early and "none",
        pod_egress.ANNOTATION: pod_egress.is_annotated(spec) and pod_egress.encode(spec.egress),
    }
    pod_labels = {PROJECT: spec.ref.owner.project, GENERATION: str(spec.ref.generation)}
    toleration = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": config.evict_after_s}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            **(_owned_metadata(spec.ref, config, policy_uid) if policy_uid else {}),
            "name": pod_name(spec.ref),
            "labels": labels(spec.ref, config) | pod_labels,
            # Kubernetes has narrower rules for a port's name than Kimo has.
            "annotations": {PORT_NAMES: ",".join(port.name for port in spec.ports)} | drop_empty(annotations),
        },
        "spec": {
            "containers": [containers.container(spec, each) for each in (spec.main, *spec.services)],
            "restartPolicy": "Always" if spec.restart else "Never",
            "terminationGracePeriodSeconds": spec.grace_s,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            # Without these, Kubernetes leaves a pod on a dead node for five minutes.
            "tolerations": [{"key": key, **toleration} for key in NODE_FAILURE_TAINTS],
            # The command is then not process 1, so SIGTERM ends it even if it has no handler.
            "shareProcessNamespace": True,
            "securityContext": _security_context(spec, has_claims=bool(claims)),
            **drop_empty(optional),
            **pod_egress.dns_fields(spec, config.egress_address, config.dns_networks),
            **({"hostUsers": False} if _has_user_namespace(spec, config) else {}),
        },
    }


def _init_containers(spec: PodSpec, config: ClusterConfig) -> list[Manifest]:
    """Return the pod's init containers, in the order in which they run."""
    image, own = config.helper_image, spec.init_container
    return [
        *(accounts.inspecting_containers(spec, image) if accounts.inspects_image(spec) else []),
        *([containers.seed_container(spec, image)] if spec.scratch else []),
        *([containers.init_container(spec, own)] if own else []),
        *mount_points.making_containers(spec, image),
        *image_volumes.copying_containers(spec, image),
        *([accounts.chown_container(spec, image)] if spec.needs_chown else []),
    ]


def _security_context(spec: PodSpec, *, has_claims: bool) -> Manifest:
    """Return the pod's `securityContext`. With users of its own, each container has its own user."""
    context: Manifest = {"seccompProfile": {"type": "RuntimeDefault"}}
    if has_claims or not spec.own_users:  # Every process is in this group, which an image may keep apart.
        context |= {"fsGroup": USER_ID, "fsGroupChangePolicy": "OnRootMismatch"}
    if not spec.own_users:
        user = USER_ID if spec.user is None else spec.user
        context |= {"runAsNonRoot": user != 0, "runAsUser": user, "runAsGroup": user}
    return context


def _has_user_namespace(spec: PodSpec, config: ClusterConfig) -> bool:
    """Return whether the pod gets `hostUsers: false`, which a kubelet refuses with most RuntimeClasses."""
    is_wanted = config.user_namespaces if spec.is_builder else bool(spec.own_users)
    return is_wanted and not _runtime_class(spec, config)


def _runtime_class(spec: PodSpec, config: ClusterConfig) -> str:
    """Return the pod's RuntimeClass. A builder with no confinement of its own has that of the workloads."""
    if spec.is_builder and (config.build_runtime_class or config.user_namespaces):
        return config.build_runtime_class
    return config.runtime_class


def ungate_patch(pod: Pod) -> Manifest:
    """Return the patch that removes only Kimo's scheduling gate, since the cluster may have added others."""
    return {"metadata": {"uid": pod.uid}, "spec": {"schedulingGates": [{"name": GATE, "$patch": "delete"}]}}


def resize_patch(pod: Pod, cpu: str) -> Manifest:
    """Return the patch that sets each container's CPU. Requests equal limits, to keep the QoS class."""
    resources = {"requests": {"cpu": cpu}, "limits": {"cpu": cpu}}
    names = map(containers.container_name, ("", *pod.services))
    resized = [{"name": name, "resources": resources} for name in names]
    return {"metadata": {"uid": pod.uid}, "spec": {"containers": resized}}


def debug_container_patch(pod: Pod, debug: DebugContainer) -> Manifest:
    """Return the patch that adds an ephemeral container to the pod, and keeps those that it has."""
    added = [containers.ephemeral_container(debug)]
    return {"metadata": {"uid": pod.uid}, "spec": {"ephemeralContainers": added}}


def claim_name(volume_id: str) -> str:
    return f"kimo-{volume_id}"


def claim(owner: Owner, size: str, config: ClusterConfig) -> Manifest:
    """Return the PersistentVolumeClaim of a volume or a workspace. `size` is a quantity, such as 2Gi."""
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": claim_name(owner.id), "labels": labels(PodRef(owner), config)},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": size}},
            **drop_empty({"storageClassName": config.volume_class}),
        },
    }


def deployment(spec: PodSpec, config: ClusterConfig, policy_uid: str) -> Manifest:
    """Return a Deployment of one such pod, which the NetworkPolicy with that uid owns."""
    template = pod(spec, config)
    del template["metadata"]["name"]
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": _owned_metadata(spec.ref, config, policy_uid),
        "spec": {
            "replicas": 1,
            "strategy": {"type": "Recreate"},
            "revisionHistoryLimit": 0,
            "selector": {"matchLabels": _selector(spec.ref)},
            "template": {"metadata": template["metadata"], "spec": template["spec"]},
        },
    }


def service(spec: PodSpec, config: ClusterConfig, policy_uid: str) -> Manifest:
    """Return a NodePort Service with only the pod's public ports, or if it has none, a headless Service."""
    public = [port for port in spec.ports if port.public]
    ports = [
        drop_empty({"name": f"port-{port.number}", "port": port.number, "nodePort": port.node_port})
        for port in public or spec.ports
    ]
    kind = {"type": "NodePort"} if public else {"clusterIP": "None"}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": _owned_metadata(spec.ref, config, policy_uid),
        "spec": drop_empty({**kind, "selector": _selector(spec.ref), "ports": ports}),
    }


def network_policy(spec: PodSpec, config: ClusterConfig) -> Manifest:
    """Return the policy that admits Kimo to private ports and anyone to public ones, and limits egress."""
    gateway: Manifest = {
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "kimo"}},
        "namespaceSelector": _namespace_selector(config.gateway_namespace or config.namespace),
    }
    kimo = [gateway, *({"ipBlock": {"cidr": network}} for network in config.gateway_networks)]
    private, public = ([{"port": p.number} for p in spec.ports if p.public is flag] for flag in (False, True))
    # A rule with no ports would admit every port.
    ingress = [rule for rule in ({"from": kimo, "ports": private}, {"ports": public}) if rule["ports"]]
    outward = egress_rules(spec.egress, config, has_filter=pod_egress.uses_filter(spec))
    outward += egress_rules(spec.extra_egress, config, has_filter=False)
    if spec.sibling_ports:  # By labels, since Cilium never matches a pod by its address.
        siblings = {"podSelector": {"matchLabels": {OWNER: spec.ref.owner.id}}}
        outward.append({"to": [siblings], "ports": [{"port": port} for port in spec.sibling_ports]})
    return {
        **NETWORK_POLICY,
        "metadata": {"name": spec.ref.name, "labels": labels(spec.ref, config)},
        "spec": {
            "podSelector": {"matchLabels": _selector(spec.ref)},
            "policyTypes": ["Ingress", "Egress"],
            **drop_empty({"ingress": ingress, "egress": outward}),
            # Even if it is empty, so that it replaces what `set_egress` has written for an earlier pod.
            **({"egress": outward} if spec.egress_limit else {}),
        },
    }


def egress_rules(allowed: Egress, config: ClusterConfig, *, has_filter: bool) -> list[Manifest]:
    """Return the NetworkPolicy rules for an `egress`. With `has_filter`, the pod's name server is that."""
    rules = egress.parse(allowed)
    # A DNS cache on the node's own network matches no pod selector, whatever its namespace.
    caches = [{"ipBlock": {"cidr": network}} for network in config.dns_networks]
    dns = {
        "to": [{"namespaceSelector": _namespace_selector("kube-system")}, *caches],
        "ports": [{"port": 53, "protocol": "UDP"}, {"port": 53, "protocol": "TCP"}],
    }
    blocks = egress.ip_blocks(allowed, config.cluster_networks)
    addresses = [{"to": [{"ipBlock": block} for block in blocks]}] if blocks else []
    to_filter = [_filter_rule(config)] if has_filter and config.egress_address and rules.has_dns else []
    return [*([dns] if rules.is_open else []), *addresses, *to_filter]


def _filter_rule(config: ClusterConfig) -> Manifest:
    """Return the rule that opens the egress filter: its pods, or its address if it is outside the cluster."""
    pods = {
        "podSelector": {"matchLabels": pod_egress.FILTER_LABELS},
        "namespaceSelector": _namespace_selector(config.gateway_namespace or config.namespace),
    }
    address = {"ipBlock": {"cidr": str(ip_network(config.egress_address))}}
    return {"to": [pods, address], "ports": list(pod_egress.FILTER_PORTS)}


def secrets(spec: PodSpec, config: ClusterConfig, policy_uid: str) -> list[Manifest]:
    """Return the Secrets that the pod needs for its files, its secret variables and its registry login."""

    def secret(suffix: str, data: dict[str, bytes], kind: str = "Opaque") -> Manifest:
        return {
            "apiVersion": "v1",
            "kind": "Secret",
            "type": kind,
            "metadata": _owned_metadata(spec.ref, config, policy_uid) | {"name": f"{spec.ref.name}-{suffix}"},
            "data": {key: base64.b64encode(value).decode() for key, value in data.items()},
        }

    result = [secret("files", files)] if (files := containers.secret_files(spec)) else []
    if spec.secret_env is not None:
        result.append(secret("env", {name: value.encode() for name, value in spec.secret_env.items()}))
    if login := spec.registry_login:
        auths = docker_config({login.repository or registry_of(spec.image): login}).encode()
        result.append(secret("registry", {".dockerconfigjson": auths}, "kubernetes.io/dockerconfigjson"))
    return result


def _owned_metadata(ref: PodRef, config: ClusterConfig, policy_uid: str) -> Manifest:
    """Return metadata for an object that the ref's NetworkPolicy owns, and is deleted with."""
    owner = NETWORK_POLICY | {"name": ref.name, "uid": policy_uid}
    return {"name": ref.name, "labels": labels(ref, config), "ownerReferences": [owner]}


def _selector(ref: PodRef) -> dict[str, str]:
    return {OWNER: ref.owner.id, ROLE: ref.role}


def _namespace_selector(name: str) -> Manifest:
    return {"matchLabels": {"kubernetes.io/metadata.name": name}}
