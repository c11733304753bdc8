"""From a spec to Kubernetes objects, as pure functions."""

import base64
from dataclasses import dataclass

from environments.runtime import egress
from environments.runtime.kubernetes import containers
from environments.runtime.kubernetes.containers import Manifest, present
from environments.runtime.logins import docker_config
from environments.runtime.pod import Pod
from environments.runtime.spec import USER_ID, Owner, PodRef, PodSpec, registry_of

INSTALLATION = "kimo.dev/installation"
KIND = "kimo.dev/kind"
OWNER = "kimo.dev/owner"
PROJECT = "kimo.dev/project"
ROLE = "kimo.dev/role"
GENERATION = "kimo.dev/generation"
PORT_NAMES = "kimo.dev/port-names"
AWAITS = "kimo.dev/awaits"
PASSWD = "kimo.dev/passwd"
GATE = "kimo.dev/still-wanted"
NODE_TROUBLES = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")
EARLY_PASS = "kimo.dev/early-pass"
# Karpenter evicts even a pod that nothing will replace, to pack nodes more tightly.
STAY_PUT = "karpenter.sh/do-not-disrupt"


@dataclass(frozen=True)
class Site:
    """What is particular to this installation and its cluster."""

    installation: str
    namespace: str
    workspace_claim: str
    helper_image: str
    gateway_namespace: str = ""
    gateway_networks: tuple[str, ...] = ()
    cluster_networks: tuple[str, ...] = ()
    dns_networks: tuple[str, ...] = ()
    runtime_class: str = ""
    volume_class: str = ""
    build_namespace: str = ""
    user_namespaces: bool = True
    evict_after_s: int = 30
    kubeconfig: str = ""


def labels(ref: PodRef, site: Site) -> dict[str, str]:
    return {
        "app.kubernetes.io/managed-by": "kimo",
        INSTALLATION: site.installation,
        KIND: ref.owner.kind,
        OWNER: ref.owner.id,
        ROLE: ref.role,
    }


def pod(spec: PodSpec, site: Site) -> Manifest:
    claims = {
        containers.volume_of(mount): claim_name(mount.volume) if mount.volume else site.workspace_claim
        for mount in spec.mounts
    }
    claims |= {containers.STORE: site.workspace_claim} if spec.stored_at else {}
    volumes: list[Manifest] = [
        {"name": name, "persistentVolumeClaim": {"claimName": claim}} for name, claim in claims.items()
    ]
    if spec.scratch is not None and not spec.stored_at:
        volumes.append({"name": containers.SCRATCH, "emptyDir": {}})
    if spec.files or spec.scratch or spec.secret_file or spec.prelude:
        volumes.append({"name": "files", "secret": {"secretName": f"{spec.ref.name}-files"}})
    if passwd := containers.passwd_of(spec):  # From an annotation, which unlike a Secret costs no call.
        item = {"path": "passwd", "fieldRef": {"fieldPath": f"metadata.annotations['{PASSWD}']"}}
        volumes.append({"name": "account", "downwardAPI": {"items": [item]}})
    optional = {
        "initContainers": [
            *([containers.seeder(spec, site.helper_image)] if spec.scratch else []),
            *([containers.prelude(spec, spec.prelude)] if spec.prelude else []),
        ],
        "volumes": volumes,
        "schedulingGates": spec.gated and [{"name": GATE}],
        "runtimeClassName": site.runtime_class,
        "imagePullSecrets": spec.registry_login and [{"name": f"{spec.ref.name}-registry"}],
    }
    user = USER_ID if spec.user is None else spec.user
    # A node port leads to a pod only once its kubelet calls it ready.
    may_pass_early = spec.probe and not any(port.public for port in spec.ports)
    notes = {
        AWAITS: spec.prelude and spec.prelude.awaits,
        PASSWD: passwd,
        STAY_PUT: not spec.restart and "true",
        EARLY_PASS: may_pass_early and "none",
    }
    varying = {PROJECT: spec.ref.owner.project, GENERATION: str(spec.ref.generation)}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": spec.ref.name,
            "labels": labels(spec.ref, site) | varying,
            # Kubernetes has narrower rules for a port's name than Kimo has.
            "annotations": {PORT_NAMES: ",".join(port.name for port in spec.ports)} | present(notes),
        },
        "spec": {
            "containers": [containers.container(spec, each) for each in (spec.main, *spec.services)],
            "restartPolicy": "Always" if spec.restart else "Never",
            "terminationGracePeriodSeconds": spec.grace_s,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            # Without these, Kubernetes leaves a pod on a dead node for five minutes.
            "tolerations": [
                {
                    "key": key,
                    "operator": "Exists",
                    "effect": "NoExecute",
                    "tolerationSeconds": site.evict_after_s,
                }
                for key in NODE_TROUBLES
            ],
            # The command is then not process 1, so SIGTERM ends it even if it has no handler.
            "shareProcessNamespace": True,
            "securityContext": {
                "runAsNonRoot": user != 0,
                "runAsUser": user,
                "runAsGroup": user,
                "fsGroup": USER_ID,
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            **present(optional),
            **({"hostUsers": False} if spec.is_builder and site.user_namespaces else {}),
        },
    }


def without_gate(pod: Pod) -> Manifest:
    """The cluster may have added gates of its own."""
    return {"metadata": {"uid": pod.uid}, "spec": {"schedulingGates": [{"name": GATE, "$patch": "delete"}]}}


def resize(pod: Pod, cpu: str) -> Manifest:
    """Requests stay equal to limits, since a resize cannot change a pod's class of service."""
    resources = {"requests": {"cpu": cpu}, "limits": {"cpu": cpu}}
    resized = [{"name": containers.name_of(each), "resources": resources} for each in ("", *pod.services)]
    return {"metadata": {"uid": pod.uid}, "spec": {"containers": resized}}


def claim_name(volume_id: str) -> str:
    return f"kimo-{volume_id}"


def claim(volume_id: str, size_gib: int, site: Site) -> Manifest:
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {
            "name": claim_name(volume_id),
            "labels": labels(PodRef(Owner("volume", volume_id, "")), site),
        },
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": f"{size_gib}Gi"}},
            **present({"storageClassName": site.volume_class}),
        },
    }


def deployment(spec: PodSpec, site: Site, policy_uid: str) -> Manifest:
    template = pod(spec, site)
    del template["metadata"]["name"]
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": _attached(spec.ref, site, policy_uid),
        "spec": {
            "replicas": 1,
            "strategy": {"type": "Recreate"},
            "revisionHistoryLimit": 0,
            "selector": {"matchLabels": _selector(spec.ref)},
            "template": {"metadata": template["metadata"], "spec": template["spec"]},
        },
    }


def service(spec: PodSpec, site: Site, policy_uid: str) -> Manifest:
    """A NodePort Service opens every port that it lists, so that one lists no HTTP port."""
    public = [port for port in spec.ports if port.public]
    ports = [
        present({"name": f"port-{port.number}", "port": port.number, "nodePort": port.outside})
        for port in public or spec.ports
    ]
    kind = {"type": "NodePort"} if public else {"clusterIP": "None"}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": _attached(spec.ref, site, policy_uid),
        "spec": present({**kind, "selector": _selector(spec.ref), "ports": ports}),
    }


def network_policy(spec: PodSpec, site: Site) -> Manifest:
    gateway: Manifest = {
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "kimo"}},
        "namespaceSelector": _namespace(site.gateway_namespace or site.namespace),
    }
    kimo = [gateway, *({"ipBlock": {"cidr": network}} for network in site.gateway_networks)]
    private, public = ([{"port": p.number} for p in spec.ports if p.public is flag] for flag in (False, True))
    # A rule with no ports would admit every port.
    ingress = [rule for rule in ({"from": kimo, "ports": private}, {"ports": public}) if rule["ports"]]
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": spec.ref.name, "labels": labels(spec.ref, site)},
        "spec": {
            "podSelector": {"matchLabels": _selector(spec.ref)},
            "policyTypes": ["Ingress", "Egress"],
            **present(
                {
                    "ingress": ingress,
                    "egress": _egress(spec.egress, site) + _egress(spec.further_egress, site),
                }
            ),
        },
    }


def _egress(allowed: bool | tuple[str, ...], site: Site) -> list[Manifest]:
    if not allowed:
        return []
    # A cache on the node's own network is no pod to a policy, whatever its namespace.
    caches = [{"ipBlock": {"cidr": network}} for network in site.dns_networks]
    dns = {
        "to": [{"namespaceSelector": _namespace("kube-system")}, *caches],
        "ports": [{"port": 53, "protocol": "UDP"}, {"port": 53, "protocol": "TCP"}],
    }
    blocks = egress.blocks(allowed, site.cluster_networks)
    addresses = [{"to": [{"ipBlock": block} for block in blocks]}] if blocks else []
    return [dns, *addresses] if allowed is True else addresses


def secrets(spec: PodSpec, site: Site, policy_uid: str) -> list[Manifest]:
    def secret(suffix: str, data: dict[str, bytes], kind: str = "Opaque") -> Manifest:
        return {
            "apiVersion": "v1",
            "kind": "Secret",
            "type": kind,
            "metadata": _attached(spec.ref, site, policy_uid) | {"name": f"{spec.ref.name}-{suffix}"},
            "data": {key: base64.b64encode(value).decode() for key, value in data.items()},
        }

    made = [secret("files", files)] if (files := containers.files(spec)) else []
    if spec.secret_env is not None:
        made.append(secret("env", {name: value.encode() for name, value in spec.secret_env.items()}))
    if login := spec.registry_login:
        data = {
            ".dockerconfigjson": docker_config({login.repository or registry_of(spec.image): login}).encode()
        }
        made.append(secret("registry", data, "kubernetes.io/dockerconfigjson"))
    return made


def _attached(ref: PodRef, site: Site, policy_uid: str) -> Manifest:
    """Metadata for what belongs to the policy, so that Kubernetes removes it with the policy."""
    owner = {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "name": ref.name,
        "uid": policy_uid,
    }
    return {"name": ref.name, "labels": labels(ref, site), "ownerReferences": [owner]}


def _selector(ref: PodRef) -> dict[str, str]:
    return {OWNER: ref.owner.id, ROLE: ref.role}


def _namespace(name: str) -> Manifest:
    return {"matchLabels": {"kubernetes.io/metadata.name": name}}
