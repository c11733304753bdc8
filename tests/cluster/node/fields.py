"""The fields of a pod that this node understands. Any other fails the pod, so that none passes unnoticed."""

ANY = object()


def allow(*names, **nested):
    return dict.fromkeys(names, ANY) | nested


PROBE = allow(
    *("periodSeconds", "timeoutSeconds", "failureThreshold", "initialDelaySeconds"),
    successThreshold={1},
    httpGet=allow("path", "port", scheme={"HTTP"}),
    tcpSocket=allow("port"),
    exec=allow("command"),
)
RESOURCES = allow("cpu", "memory", "ephemeral-storage")
CONTAINER = allow(
    *("name", "image", "imagePullPolicy", "command", "args", "workingDir", "resizePolicy"),
    *("terminationMessagePath", "terminationMessagePolicy"),
    env=allow("name", "value"),
    envFrom=allow(secretRef=allow("name"), configMapRef=allow("name")),
    ports=allow("name", "containerPort", protocol={"TCP"}),
    volumeMounts=allow("name", "mountPath", "subPath", "readOnly"),
    resources=allow(requests=RESOURCES, limits=RESOURCES),
    readinessProbe=PROBE,
    lifecycle=allow(preStop=allow(exec=allow("command"))),
    securityContext=allow(
        *("allowPrivilegeEscalation", "runAsUser", "runAsGroup", "runAsNonRoot"),
        capabilities=allow("add", drop={"ALL"}),
        appArmorProfile=allow(type={"Unconfined"}),
    ),
)
POD = allow(
    # These are for the scheduler and the API server.
    *("nodeName", "nodeSelector", "affinity", "tolerations", "schedulerName", "priority", "preemptionPolicy"),
    *(
        "serviceAccount",
        "serviceAccountName",
        "dnsPolicy",
        "enableServiceLinks",
        "automountServiceAccountToken",
    ),
    *("restartPolicy", "terminationGracePeriodSeconds", "shareProcessNamespace", "runtimeClassName"),
    hostUsers={False},
    dnsConfig=allow("nameservers"),
    containers=CONTAINER,
    initContainers=CONTAINER,
    ephemeralContainers=CONTAINER,
    imagePullSecrets=allow("name"),
    securityContext=allow(
        *("runAsUser", "runAsGroup", "runAsNonRoot", "fsGroup", "fsGroupChangePolicy"),
        seccompProfile=allow(type={"RuntimeDefault"}),
    ),
    volumes=allow(
        "name",
        emptyDir=allow("sizeLimit"),
        secret=allow("secretName", defaultMode={0o644}),
        configMap=allow("name", defaultMode={0o644}),
        downwardAPI=allow(
            items=allow("path", fieldRef=allow("fieldPath", "apiVersion")), defaultMode={0o644}
        ),
        persistentVolumeClaim=allow("claimName"),
    ),
)


def unsupported_fields(value, shape=POD, path="spec"):
    """Yield the path of each field or value in `value` that `shape` does not allow."""
    if shape is ANY:
        return
    if isinstance(value, list):
        for item in value:
            yield from unsupported_fields(item, shape, path)
    elif isinstance(shape, set):
        yield from [] if value in shape else [f"{path}={value}"]
    else:
        for name, inner in value.items():
            yield from (
                unsupported_fields(inner, shape[name], f"{path}.{name}")
                if name in shape
                else [f"{path}.{name}"]
            )
