"""The fields of a pod that this node understands. Any other fails the pod, so that none passes unnoticed."""

ANY = object()


def some(*names, **nested):
    return dict.fromkeys(names, ANY) | nested


PROBE = some(
    *("periodSeconds", "timeoutSeconds", "failureThreshold", "initialDelaySeconds"),
    successThreshold={1},
    httpGet=some("path", "port", scheme={"HTTP"}),
    tcpSocket=some("port"),
    exec=some("command"),
)
RESOURCES = some("cpu", "memory", "ephemeral-storage")
CONTAINER = some(
    *("name", "image", "imagePullPolicy", "command", "args", "workingDir", "resizePolicy"),
    *("terminationMessagePath", "terminationMessagePolicy"),
    env=some("name", "value"),
    envFrom=some(secretRef=some("name"), configMapRef=some("name")),
    ports=some("name", "containerPort", protocol={"TCP"}),
    volumeMounts=some("name", "mountPath", "subPath", "readOnly"),
    resources=some(requests=RESOURCES, limits=RESOURCES),
    readinessProbe=PROBE,
    lifecycle=some(preStop=some(exec=some("command"))),
    securityContext=some(
        allowPrivilegeEscalation={False},
        capabilities=some("add", drop={"ALL"}),
        appArmorProfile=some(type={"Unconfined"}),
    ),
)
POD = some(
    # These are for the scheduler and the API server.
    *("nodeName", "nodeSelector", "affinity", "tolerations", "schedulerName", "priority", "preemptionPolicy"),
    *(
        "serviceAccount",
        "serviceAccountName",
        "dnsPolicy",
        "enableServiceLinks",
        "automountServiceAccountToken",
    ),
    *("restartPolicy", "terminationGracePeriodSeconds", "shareProcessNamespace"),
    hostUsers={False},
    containers=CONTAINER,
    initContainers=CONTAINER,
    imagePullSecrets=some("name"),
    securityContext=some(
        *("runAsUser", "runAsGroup", "runAsNonRoot", "fsGroup", "fsGroupChangePolicy"),
        seccompProfile=some(type={"RuntimeDefault"}),
    ),
    volumes=some(
        "name",
        emptyDir=some("sizeLimit"),
        secret=some("secretName", defaultMode={0o644}),
        configMap=some("name", defaultMode={0o644}),
        downwardAPI=some(items=some("path", fieldRef=some("fieldPath", "apiVersion")), defaultMode={0o644}),
        persistentVolumeClaim=some("claimName"),
    ),
)


def not_understood(value, shape=POD, path="spec"):
    if shape is ANY:
        return
    if isinstance(value, list):
        for item in value:
            yield from not_understood(item, shape, path)
    elif isinstance(shape, set):
        yield from [] if value in shape else [f"{path}={value}"]
    else:
        for name, inner in value.items():
            yield from (
                not_understood(inner, shape[name], f"{path}.{name}") if name in shape else [f"{path}.{name}"]
            )
