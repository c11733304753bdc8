# Kimo behind an Application Load Balancer, which the AWS Load Balancer Controller manages. The controller finds
# the certificates for both hosts in ACM. Set trustedProxies to the ranges of the load balancer's subnets.

ingress:
  enabled: true
  className: alb
  annotations:
    alb.ingress.kubernetes.io/scheme: internet-facing
    alb.ingress.kubernetes.io/target-type: ip
    alb.ingress.kubernetes.io/listen-ports: '[{"HTTP": 80}, {"HTTPS": 443}]'
    alb.ingress.kubernetes.io/ssl-redirect: "443"
    alb.ingress.kubernetes.io/healthcheck-path: /.kimo/healthz
    # The default of 60 s would cut a request that waits for a wake, and a quiet terminal.
    alb.ingress.kubernetes.io/load-balancer-attributes: idle_timeout.timeout_seconds=3600
    alb.ingress.kubernetes.io/target-group-attributes: deregistration_delay.timeout_seconds=160

settings:
  # The load balancer must be the one that closes an idle connection.
  KIMO_KEEPALIVE_S: 3660

# A load balancer takes longer than a Service to learn that a pod is leaving.
stop: {delay: 30}
