{{- if include "kimo.hasEgressFilter" . }}
# Running pods have this Service's address as their name server, so it must not be deleted and made again.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-egress
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kimo.labels" (list . "egress") | nindent 4 }}
spec:
  selector: {{- include "kimo.labels" (list . "egress") | nindent 4 }}
  ports:
    - {name: dns, port: 53, protocol: UDP}
    - {name: dns-tcp, port: 53, protocol: TCP}
    - {name: tcp-http, port: 80, protocol: TCP}
    - {name: tcp-tls, port: 443, protocol: TCP}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-egress
  namespace: {{ .Release.Namespace | quote }}
spec:
  podSelector:
    matchLabels: {{- include "kimo.labels" (list . "egress") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 53, protocol: UDP}, {port: 53}, {port: 80}, {port: 443}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ include "kimo.workloadsNamespace" . | quote }}}
{{- end }}
{{- end }}
