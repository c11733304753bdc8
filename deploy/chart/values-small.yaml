# Kimo on one node with two cores, such as k3s or kind, with its own database and storage. Only `image` is missing.
# See docs/getting-started/install-on-kubernetes.md.

# These work through `kubectl port-forward`, with no Ingress controller and no DNS.
publicUrl: http://localhost:8080
domain: workloads.localhost
ingress: {enabled: false}

bundled: {enabled: true}
demos: true

settings:
  # The default tiers that fit beside Kimo.
  KIMO_TIERS: "0.5:512:2048, 1:2048:4096"

processes:
  web: {replicas: 1, resources: {requests: {cpu: 50m, memory: 192Mi}}}
  gateway: {replicas: 1, resources: {requests: {cpu: 50m, memory: 128Mi}}}
  worker: {replicas: 1, resources: {requests: {cpu: 25m, memory: 128Mi}}}
  courier: {replicas: 1, resources: {requests: {cpu: 10m, memory: 128Mi}}}
  porter: {replicas: 1, resources: {requests: {cpu: 25m, memory: 128Mi}, limits: {memory: 2Gi}}}
  beat: {replicas: 1, resources: {requests: {cpu: 10m, memory: 96Mi}}}
  watcher: {replicas: 1, resources: {requests: {cpu: 25m, memory: 128Mi}}}
  egress: {replicas: 1, resources: {requests: {cpu: 10m, memory: 128Mi}}}

spool: {size: 10Gi}

workloads:
  workspaces: {size: 20Gi, accessMode: ReadWriteOnce}
