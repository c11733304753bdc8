{{- if not .Values.accessOnly }}
# Helm changes nothing else until this has succeeded. So it can use nothing that the chart makes.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-setup
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{- include "kimo.labels" (list . "setup") | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "kimo.pod" (list . dict) | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - name: setup
          args: [manage, setup, --no-secrets{{ if not .Values.demos }}, --no-demos{{ end }}]
          resources: {{ toJson .Values.processes.web.resources }}
          {{- include "kimo.container" . | nindent 10 }}
          {{- include "kimo.environment" (list . dict) | nindent 10 }}
{{- end }}
