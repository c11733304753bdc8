{{- if and .Values.httpRoute.parentRefs (not .Values.accessOnly) }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ toJson .Values.httpRoute.annotations }}
spec:
  parentRefs: {{ toJson .Values.httpRoute.parentRefs }}
  hostnames: [{{ include "kimo.host" . | quote }}, {{ print "*." (include "kimo.domain" .) | quote }}]
  rules:
    - backendRefs: [{name: {{ .Release.Name }}-gateway, port: 80}]
      {{- with .Values.httpRoute.timeout }}
      timeouts: {request: {{ quote . }}}
      {{- end }}
{{- end }}
