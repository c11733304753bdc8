{{- if and (not .Values.accessOnly) (or .Values.restored (not .Values.bundled.enabled)) }}
{{- $jobs := list (include "kimo.setupArguments" . | fromYamlArray) }}
{{- if .Values.restored }}
{{- $jobs = append $jobs (list "manage" "restored" (printf "--last-invoice=%d" (int .Values.lastInvoice))) }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
# The release's other policies do not exist yet, and some network plugins cut off a pod that no policy selects.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-setup
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  podSelector:
    matchLabels: {{- include "kimo.releaseLabels" . | nindent 6 }}
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [setup, restored]}]
  policyTypes: [Ingress]
{{- end }}
{{- range $position, $arguments := $jobs }}
{{- $name := index $arguments 1 }}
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
          args: {{ toJson $arguments }}
          resources: {{ toJson $.Values.processes.web.resources }}
          {{- include "kimo.container" $ | nindent 10 }}
          {{- include "kimo.environment" (list $ dict) | nindent 10 }}
{{- end }}
{{- end }}
