# See docs/getting-started/install-on-kubernetes.md.

# Required. The image that you built from deploy/Containerfile, with its tag or digest.
image: ""
# Names of Secrets in this namespace. The meter's namespace needs Secrets of the same names.
imagePullSecrets: []

# Required. Where users reach the API and the console, such as https://kimo.example.com.
publicUrl: ""
# Required. Workloads are at <host>.<domain>. It is a registered domain of their own, such as example.net.
domain: ""
# Further public suffixes, such as co.uk, under which unrelated people register names.
publicSuffixes: []

# A Secret of yours in this namespace. Each of its keys is a setting, and these must be there:
# KIMO_SECRET_KEY, KIMO_DATABASE_URL, KIMO_REDIS_URL and KIMO_OBJECTS.
# With `bundled`, it is optional, and its keys override the generated ones.
secret: kimo
# Settings that are not secret, such as KIMO_RUNTIME_CLASS: gvisor. See docs/reference/settings.md.
settings: {}
logFormat: json
# CIDRs of the Ingress controller and the load balancers in front of it. Required with an Ingress or a route.
trustedProxies: []
# The cluster's pod, service and node ranges, to which no template can allow egress.
clusterNetworks: []
# Whether the first start makes the demo templates, and a public environment.
demos: false

# A PostgreSQL, a Valkey and a claim for objects in this namespace, and a generated Secret. All of Kimo's processes
# then run on one node. See values-small.yaml. It needs Helm itself: `helm template` would generate new secrets each time.
bundled:
  enabled: false
  # Empty means the cluster's default class.
  storageClass: ""
  # `user` is the id of the image's own account. A database opens only with the major version that made it.
  postgres:
    image: docker.io/library/postgres:17
    user: 999
    size: 10Gi
    resources: {requests: {cpu: 50m, memory: 256Mi}, limits: {memory: 1Gi}}
  valkey:
    image: docker.io/valkey/valkey:8
    user: 999
    resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 512Mi}}
  objects:
    size: 20Gi

ingress:
  enabled: true
  className: ""
  annotations: {}
  # Secrets with the certificates for the host of publicUrl, and for *.<domain>.
  tlsSecret: ""
  workloadsTlsSecret: ""

# A route of the Gateway API. Set ingress.enabled to false with it.
httpRoute:
  # The Gateways whose listeners cover both hosts, as in [{name: public, namespace: gateways}]. Empty means no route.
  parentRefs: []
  annotations: {}
  # The limit on a whole request, where 0s means none. Set "" for an implementation that does not support this field.
  timeout: 0s

service:
  type: ClusterIP
  annotations: {}

# Each process can also have its own nodeSelector, tolerations and podAnnotations.
processes:
  web: {replicas: 2, resources: {requests: {cpu: 250m, memory: 256Mi}, limits: {memory: 1Gi}}}
  gateway: {replicas: 2, resources: {requests: {cpu: 250m, memory: 192Mi}, limits: {memory: 1Gi}}}
  worker: {replicas: 2, resources: {requests: {cpu: 100m, memory: 192Mi}, limits: {memory: 1Gi}}}
  courier: {replicas: 2, resources: {requests: {cpu: 50m, memory: 192Mi}, limits: {memory: 1Gi}}}
  porter: {replicas: 2, resources: {requests: {cpu: 250m, memory: 512Mi}, limits: {memory: 4Gi}}}
  beat: {replicas: 2, resources: {requests: {cpu: 20m, memory: 128Mi}, limits: {memory: 512Mi}}}
  watcher: {replicas: 2, resources: {requests: {cpu: 100m, memory: 192Mi}, limits: {memory: 1Gi}}}
  # It carries out the host names in `egress`, and is the name server of sessions. With no replicas, names are refused.
  egress: {replicas: 2, resources: {requests: {cpu: 50m, memory: 192Mi}, limits: {memory: 1Gi}}}

# These are for every process but the meter, and for the set-up job.
nodeSelector: {}
tolerations: []
podAnnotations: {}
# Volumes for files that settings name, such as KIMO_TRUSTED_KEYS. They must exist before the install.
volumes: []
volumeMounts: []

serviceAccount:
  # For example, the cloud role that gives access to the bucket.
  annotations: {}

# After SIGTERM, web and gateway accept requests for `delay` seconds, until no Service or Ingress sends any.
# Responses then have `grace` seconds to finish. A request may wait up to 120 seconds for a wake.
stop:
  delay: 10
  grace: 125

# The seconds that a process has to answer a probe, and to start.
probes:
  timeout: 10
  startup: 180

# Temporary disk space in each porter and web pod, for snapshots, images and build contexts in transit.
spool:
  size: 30Gi
  # With a class, each porter's spool is a volume of that class. Otherwise it is on the node's disk.
  storageClass: ""

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the gateway, besides the meters. Empty means anyone.
  gatewayFrom: []
  # NetworkPolicy peers that may reach web directly, such as Prometheus.
  # Web trusts the X-Forwarded-For header that they send.
  webFrom: []

# Further objects of the release, such as a load balancer's configuration. They may contain Helm templates.
extraObjects: []

# If false, create the three namespaces below yourself, with their Pod Security labels.
createNamespaces: true

workloads:
  # Empty means <this namespace>-workloads.
  namespace: ""
  # The namespace's Pod Security level. Empty means `baseline` for pods in a user namespace or with a RuntimeClass,
  # and `restricted` for the rest. Set `baseline` if KIMO_ALLOWED_USERS has root, or with KIMO_ALLOWED_CAPABILITIES.
  podSecurity: ""
  # The claim that holds the workspaces of environments and sessions.
  workspaces:
    # If false, there are no environments, and a session's workspace is on its node's disk.
    enabled: true
    size: 50Gi
    # With several nodes, the class must offer ReadWriteMany. Empty means the cluster's default class.
    storageClass: ""
    accessMode: ReadWriteMany
    # An existing claim in that namespace, to use instead of creating one.
    existingClaim: ""

# A namespace for the pods that build Containerfiles. Pod Security admits them only at `privileged`.
builds:
  enabled: false
  # Empty means <this namespace>-builds.
  namespace: ""

# Without a meter, nothing is charged for.
meter:
  enabled: true
  # Empty means <this namespace>-meter.
  namespace: ""
  # If empty, a token is generated at the first install. Set one if you apply the output of `helm template`,
  # which would generate a new token each time.
  token: ""
  # The PEM of the CA that must have signed the kubelets' certificates. If empty, self-signed ones are accepted.
  kubeletAuthority: ""
  nodeSelector: {}
  tolerations: [{operator: Exists}]
  resources: {requests: {cpu: 20m, memory: 96Mi}, limits: {memory: 256Mi}}

# Install only the namespaces, the permissions and the claim. Use this for a `kimo up` outside the cluster, or
# to stop Kimo for a restore.
accessOnly: false
# Set these only for the upgrade that starts Kimo on data from a backup. See docs/operations/backup.md.
restored: false
lastInvoice: 0
