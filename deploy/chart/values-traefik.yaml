# Kimo behind Traefik. Traefik itself needs deploy/traefik/values.yaml, or on k3s, deploy/traefik/k3s.yaml.
# Set trustedProxies to the range of Traefik's pods.

ingress:
  enabled: true
  className: traefik

settings:
  # Traefik keeps an idle connection to the gateway for 90 s, and must be the one that closes it.
  KIMO_KEEPALIVE_S: 120
