"""From a spec to Kubernetes objects, as pure functions."""

import base64
import json
from dataclasses import dataclass
from typing import Any

from environments.runtime.kubernetes import egress
from environments.runtime.spec import FILES_FOLDER, FILES_VARIABLE, MAIN, PodRef, PodSpec, port_variables

Manifest = dict[str, Any]

INSTALLATION = "kimo.dev/installation"
KIND = "kimo.dev/kind"
OWNER = "kimo.dev/owner"
PROJECT = "kimo.dev/project"
ROLE = "kimo.dev/role"
GENERATION = "kimo.dev/generation"
PORT_NAMES = "kimo.dev/port-names"

USER_ID = 1000


@dataclass(frozen=True)
class Site:
    """What is particular to this installation and its cluster."""

    installation: str
    namespace: str
    workspace_claim: str
    gateway_namespace: str = ""
    gateway_networks: tuple[str, ...] = ()
    cluster_networks: tuple[str, ...] = ()
    runtime_class: str = ""
    kubeconfig: str = ""


def labels(ref: PodRef, site: Site) -> dict[str, str]:
    return {
        "app.kubernetes.io/managed-by": "kimo",
        INSTALLATION: site.installation,
        KIND: ref.owner.kind,
        OWNER: ref.owner.id,
        PROJECT: ref.owner.project,
        ROLE: ref.role,
    }


def pod(spec: PodSpec, site: Site) -> Manifest:
    volumes: list[Manifest] = []
    if spec.mounts:
        volumes.append({"name": "store", "persistentVolumeClaim": {"claimName": site.workspace_claim}})
    if spec.files:
        volumes.append({"name": "files", "secret": {"secretName": f"{spec.ref.name}-files"}})
    optional = {
        "volumes": volumes,
        "runtimeClassName": site.runtime_class,
        "imagePullSecrets": spec.registry_login and [{"name": f"{spec.ref.name}-registry"}],
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": spec.ref.name,
            "labels": {**labels(spec.ref, site), GENERATION: str(spec.ref.generation)},
            # Kubernetes has narrower rules for a port's name than Kimo has.
            "annotations": {PORT_NAMES: ",".join(port.name for port in spec.ports)},
        },
        "spec": {
            "containers": [_container(spec)],
            "restartPolicy": "Always" if spec.restart else "Never",
            "terminationGracePeriodSeconds": spec.grace_s,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            # The command is then not process 1, so SIGTERM ends it even if it has no handler.
            "shareProcessNamespace": True,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": USER_ID,
                "runAsGroup": USER_ID,
                "fsGroup": USER_ID,
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            **_present(optional),
        },
    }


def _container(spec: PodSpec) -> Manifest:
    numbers = {port.name: port.number for port in spec.ports}
    home = spec.mounts[0].folder if spec.mounts else "/tmp"
    # A plain variable would hide a secret of the same name.
    plain = {"HOST": "0.0.0.0", "HOME": home, **spec.env}.items()
    env = {name: value for name, value in plain if name not in (spec.secret_env or {})}
    env |= port_variables(numbers) | {mount.variable: mount.folder for mount in spec.mounts}
    mounts = [
        _present({"name": "store", "mountPath": m.folder, "subPath": m.path, "readOnly": m.read_only})
        for m in spec.mounts
    ]
    if spec.files:
        env[FILES_VARIABLE] = FILES_FOLDER
        mounts.append({"name": "files", "mountPath": FILES_FOLDER, "readOnly": True})
    limits = {
        "cpu": f"{round(spec.limits.cpu * 1000)}m",
        "memory": f"{spec.limits.memory_mib}Mi",
        "ephemeral-storage": f"{spec.limits.disk_mib}Mi",
    }
    container = {
        "name": MAIN,
        "image": spec.image,
        "command": [_literal(word) for word in spec.command],
        "workingDir": home,
        "env": [{"name": name, "value": _literal(value)} for name, value in env.items()],
        "envFrom": spec.secret_env and [{"secretRef": {"name": f"{spec.ref.name}-env"}}],
        "ports": [{"containerPort": number} for number in numbers.values()],
        "volumeMounts": mounts,
        "resources": {"requests": limits, "limits": limits},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    if probe := spec.probe:
        port = {"port": numbers[probe.port]}
        container["readinessProbe"] = {
            **({"httpGet": {**port, "path": probe.path}} if probe.path else {"tcpSocket": port}),
            "periodSeconds": probe.period_s,
            "failureThreshold": probe.failure_threshold,
        }
    return _present(container)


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
            "podSelector": {"matchLabels": {OWNER: spec.ref.owner.id, ROLE: spec.ref.role}},
            "policyTypes": ["Ingress", "Egress"],
            **_present({"ingress": ingress, "egress": _egress(spec.egress, site)}),
        },
    }


def _egress(allowed: bool | tuple[str, ...], site: Site) -> list[Manifest]:
    if not allowed:
        return []
    dns = {
        "to": [{"namespaceSelector": _namespace("kube-system")}],
        "ports": [{"port": 53, "protocol": "UDP"}, {"port": 53, "protocol": "TCP"}],
    }
    blocks = egress.blocks(allowed, site.cluster_networks)
    addresses = [{"to": [{"ipBlock": block} for block in blocks]}] if blocks else []
    return [dns, *addresses] if allowed is True else addresses


def secrets(spec: PodSpec, site: Site, policy_uid: str) -> list[Manifest]:
    """They belong to the policy, so that Kubernetes removes them with it."""
    owner = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "name": spec.ref.name}

    def secret(suffix: str, data: dict[str, bytes], kind: str = "Opaque") -> Manifest:
        return {
            "apiVersion": "v1",
            "kind": "Secret",
            "type": kind,
            "metadata": {
                "name": f"{spec.ref.name}-{suffix}",
                "labels": labels(spec.ref, site),
                "ownerReferences": [{**owner, "uid": policy_uid}],
            },
            "data": {key: base64.b64encode(value).decode() for key, value in data.items()},
        }

    made = [secret("files", spec.files)] if spec.files else []
    if spec.secret_env is not None:
        made.append(secret("env", {name: value.encode() for name, value in spec.secret_env.items()}))
    if login := spec.registry_login:
        config = {"auths": {_registry(spec.image): {"username": login.username, "password": login.password}}}
        data = {".dockerconfigjson": json.dumps(config).encode()}
        made.append(secret("registry", data, "kubernetes.io/dockerconfigjson"))
    return made


def _registry(image: str) -> str:
    first, slash, _ = image.partition("/")
    return first if slash and ("." in first or ":" in first or first == "localhost") else "docker.io"


def _namespace(name: str) -> Manifest:
    return {"matchLabels": {"kubernetes.io/metadata.name": name}}


def _literal(text: str) -> str:
    """The kubelet expands $(NAME) and turns $$ into $."""
    return text.replace("$", "$$")


def _present(fields: Manifest) -> Manifest:
    return {name: value for name, value in fields.items() if value}
