# Kimo behind GKE's Ingress, on a Standard cluster. Autopilot refuses the meter's hostPath.

ingress:
  enabled: true
  annotations:
    kubernetes.io/ingress.class: gce

# The ranges of Google's proxies. Repeat them in your own values, and add the load balancer's own address, which
# they put in X-Forwarded-For after the visitor's.
trustedProxies: [130.211.0.0/22, 35.191.0.0/16]

service:
  annotations:
    cloud.google.com/neg: '{"ingress": true}'
    cloud.google.com/backend-config: '{"default": "kimo-gateway"}'

extraObjects:
  - apiVersion: cloud.google.com/v1
    kind: BackendConfig
    metadata:
      name: kimo-gateway
      namespace: "{{ .Release.Namespace }}"
    spec:
      # This bounds a whole response or WebSocket. The default is 30 s.
      timeoutSec: 86400
      connectionDraining: {drainingTimeoutSec: 190}
      healthCheck: {type: HTTP, port: 8080, requestPath: /.kimo/healthz}

settings:
  # The load balancer keeps an idle connection for 600 s, and must be the one that closes it.
  KIMO_KEEPALIVE_S: 620

# A load balancer takes longer than a Service to learn that a pod is leaving.
stop: {delay: 60}
