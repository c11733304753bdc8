# Each workload has a policy of its own. This policy blocks a pod's traffic whenever that one is missing.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kimo-default-deny
  namespace: {{ include "kimo.workloadsNamespace" . | quote }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/managed-by: kimo}
  policyTypes: [Ingress, Egress]
{{- if .Values.builds.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kimo-default-deny
  namespace: {{ include "kimo.buildsNamespace" . | quote }}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
{{- end }}
{{- if and .Values.networkPolicy.enabled (not .Values.accessOnly) }}
---
# A policy selects every pod, because the strict mode of Amazon's VPC CNI cuts off a pod that none selects.
# A pod's own node, and so its probes, can always reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-closed
  namespace: {{ .Release.Namespace | quote }}
spec:
  podSelector:
    matchLabels: {{- include "kimo.releaseLabels" . | nindent 6 }}
    matchExpressions: [{key: app.kubernetes.io/component, operator: NotIn, values: [gateway]}]
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-gateway
  namespace: {{ .Release.Namespace | quote }}
spec:
  podSelector:
    matchLabels: {{- include "kimo.labels" (list . "gateway") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8080}]
      {{- with .Values.networkPolicy.gatewayFrom }}
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ include "kimo.meterNamespace" $ | quote }}}
        {{- range . }}
        - {{ toJson . }}
        {{- end }}
      {{- end }}
{{- if include "kimo.hasMeter" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-meter
  namespace: {{ include "kimo.meterNamespace" . | quote }}
spec:
  podSelector:
    matchLabels: {{- include "kimo.labels" (list . "meter") | nindent 6 }}
  policyTypes: [Ingress]
{{- end }}
---
# Only the gateway and `webFrom` may reach web, because web trusts X-Forwarded headers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-web
  namespace: {{ .Release.Namespace | quote }}
spec:
  podSelector:
    matchLabels: {{- include "kimo.labels" (list . "web") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      from:
        - podSelector:
            matchLabels: {{- include "kimo.labels" (list . "gateway") | nindent 14 }}
        {{- range .Values.networkPolicy.webFrom }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
