# See docs/getting-started/install-on-kubernetes.md.

# Required. The image that you built from deploy/Containerfile, with its tag or digest.
image: ""
# Names of Secrets in this namespace. The meter's namespace needs the same.
imagePullSecrets: []

# Required. Where users reach the API and the console, such as https://kimo.example.com.
publicUrl: ""
# Required. Workloads are at <host>.<domain>. It is a registered domain of their own, such as example.net.
domain: ""
# Further endings under which unrelated people register names, as they do under co.uk.
publicSuffixes: []

# A Secret of yours in this namespace. Each of its keys is a setting, and these must be there:
# KIMO_SECRET_KEY, KIMO_DATABASE_URL, KIMO_REDIS_URL and KIMO_OBJECTS.
secret: kimo
# Settings that are no secret, such as KIMO_RUNTIME_CLASS: gvisor. See docs/reference/settings.md.
settings: {}
logFormat: json
# CIDRs of the Ingress controller and the load balancers before it. Required with an Ingress.
trustedProxies: []
# The cluster's pod, service and node ranges, which no template can open.
clusterNetworks: []
# Whether the first start makes the demo templates, and a public environment.
demos: false

ingress:
  enabled: true
  className: ""
  annotations: {}
  # Secrets with the certificates for the host of publicUrl, and for *.<domain>.
  tlsSecret: ""
  workloadsTlsSecret: ""

service:
  type: ClusterIP
  annotations: {}

# Each can also have a nodeSelector, tolerations and podAnnotations of its own.
processes:
  web: {replicas: 2, resources: {requests: {cpu: 250m, memory: 256Mi}, limits: {memory: 1Gi}}}
  gateway: {replicas: 2, resources: {requests: {cpu: 250m, memory: 192Mi}, limits: {memory: 1Gi}}}
  worker: {replicas: 2, resources: {requests: {cpu: 100m, memory: 192Mi}, limits: {memory: 1Gi}}}
  courier: {replicas: 2, resources: {requests: {cpu: 50m, memory: 192Mi}, limits: {memory: 1Gi}}}
  porter: {replicas: 2, resources: {requests: {cpu: 250m, memory: 512Mi}, limits: {memory: 4Gi}}}
  beat: {replicas: 2, resources: {requests: {cpu: 20m, memory: 128Mi}, limits: {memory: 512Mi}}}
  watcher: {replicas: 2, resources: {requests: {cpu: 100m, memory: 192Mi}, limits: {memory: 1Gi}}}

# These are for every process but the meter, and for the set-up job.
nodeSelector: {}
tolerations: []
podAnnotations: {}
# For files that settings name, such as KIMO_TRUSTED_KEYS. They must exist before the chart is installed.
volumes: []
volumeMounts: []

serviceAccount:
  # Such as a cloud's role for the bucket.
  annotations: {}

# Seconds. After SIGTERM, web and gateway go on taking requests for `delay`, until no Service or Ingress sends them
# any. Answers then have `grace` to finish. A wake may be held for 120.
stop:
  delay: 10
  grace: 125

# Room for captures, images and contexts on their way, in each porter and web.
spool:
  size: 30Gi
  # With a class, a porter's is a volume of that class. Otherwise it is on the node's disk.
  storageClass: ""

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach web past the gateway, such as Prometheus.
  # Web believes the X-Forwarded-For that they send.
  webFrom: []

# Without this, make the three namespaces below yourself, with their Pod Security labels.
createNamespaces: true

workloads:
  # <this namespace>-workloads, if empty.
  namespace: ""
  # `baseline` if templates may run as root.
  podSecurity: restricted
  workspaces:
    size: 50Gi
    # With several nodes, one that offers ReadWriteMany. The cluster's default, if empty.
    storageClass: ""
    accessMode: ReadWriteMany
    # A claim of yours in that namespace, to use instead.
    existingClaim: ""

# A namespace for the pods that build Containerfiles. Pod Security admits them only at `privileged`.
builds:
  enabled: false
  # <this namespace>-builds, if empty.
  namespace: ""

# Without a meter, nothing is charged for.
meter:
  enabled: true
  # <this namespace>-meter, if empty.
  namespace: ""
  # Made at the first install, if empty. Set it if you apply the output of `helm template`, which would make a new one each time.
  token: ""
  # PEM of the authority behind the kubelets' certificates, or `none` for no check. The cluster's, if empty.
  kubeletAuthority: ""
  nodeSelector: {}
  tolerations: [{operator: Exists}]
  resources: {requests: {cpu: 20m, memory: 96Mi}, limits: {memory: 256Mi}}

# Only the namespaces, the rights and the claim: for a `kimo up` outside the cluster, or to stop Kimo for a restore.
accessOnly: false
# For the one upgrade that starts Kimo on data from a backup. See docs/operations/backup.md.
restored: false
lastInvoice: 0
