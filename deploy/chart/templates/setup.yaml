{{- if not .Values.accessOnly }}
{{- $jobs := list (list "setup" "--no-secrets") }}
{{- if not .Values.demos }}{{ $jobs = list (append (first $jobs) "--no-demos") }}{{ end }}
{{- if .Values.restored }}
{{- $jobs = append $jobs (list "restored" (printf "--last-invoice=%d" (int .Values.lastInvoice))) }}
{{- end }}
{{- range $position, $command := $jobs }}
{{- $name := first $command }}
{{- $isSetup := eq $name "setup" }}
---
# Helm changes nothing else until this job succeeds, so at install the job cannot use the chart's resources.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: {{ quote $position }}
    # The `restored` job is kept, because its log reports what the restore found.
    helm.sh/hook-delete-policy: before-hook-creation{{ if $isSetup }},hook-succeeded{{ end }}
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{- include "kimo.labels" (list $ $name) | nindent 8 }}
      annotations: {{ toJson $.Values.podAnnotations }}
    spec:
      {{- include "kimo.pod" (list $ dict) | nindent 6 }}
      {{- if $isSetup }}
      automountServiceAccountToken: false
      {{- else }}
      serviceAccountName: {{ $.Release.Name }}
      {{- end }}
      restartPolicy: Never
      containers:
        - name: {{ $name }}
          args: {{ prepend $command "manage" | toJson }}
          resources: {{ toJson $.Values.processes.web.resources }}
          {{- include "kimo.container" $ | nindent 10 }}
          {{- include "kimo.environment" (list $ dict) | nindent 10 }}
{{- end }}
{{- end }}
