{{- if not .Values.accessOnly }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-gateway
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kimo.labels" (list . "gateway") | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "kimo.labels" (list . "gateway") | nindent 4 }}
  ports: [{name: http, port: 80, targetPort: http}]
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-web
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kimo.labels" (list . "web") | nindent 4 }}
spec:
  selector: {{- include "kimo.labels" (list . "web") | nindent 4 }}
  ports: [{name: http, port: 8000, targetPort: http}]
{{- end }}
