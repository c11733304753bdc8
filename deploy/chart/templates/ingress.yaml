{{- if and .Values.ingress.enabled (not .Values.accessOnly) }}
{{- $secrets := dict (include "kimo.host" .) .Values.ingress.tlsSecret (print "*." (include "kimo.domain" .)) .Values.ingress.workloadsTlsSecret }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ toJson .Values.ingress.annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if values $secrets | compact }}
  tls:
    {{- range $host, $secret := $secrets }}
    {{- if $secret }}
    - {hosts: [{{ quote $host }}], secretName: {{ quote $secret }}}
    {{- end }}
    {{- end }}
  {{- end }}
  rules:
    {{- range $host, $_ := $secrets }}
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: {service: {name: {{ $.Release.Name }}-gateway, port: {name: http}}}
    {{- end }}
{{- end }}
