# The values in values.yaml, for the Traefik that comes with k3s. This replaces any HelmChartConfig that Traefik
# has: kubectl apply -f deploy/traefik/k3s.yaml
apiVersion: helm.cattle.io/v1
kind: HelmChartConfig
metadata:
  name: traefik
  namespace: kube-system
spec:
  valuesContent: |
    ports:
      web: {transport: {respondingTimeouts: {readTimeout: 1h}}}
      websecure: {transport: {respondingTimeouts: {readTimeout: 1h}}}
