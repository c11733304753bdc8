{{- $namespace := include "kimo.workloadsNamespace" . }}
{{- $values := .Values.workloads.workspaces }}
{{- if and $values.enabled (not $values.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kimo-workspaces
  namespace: {{ quote $namespace }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ $values.accessMode }}]
  {{- with $values.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources: {requests: {storage: {{ $values.size }}}}

{{- $class := include "kimo.storageClass" $values.storageClass | fromJson }}
{{- $phase := lookup "v1" "PersistentVolumeClaim" $namespace "kimo-workspaces" | dig "status" "phase" "" }}
{{- if and (eq (get $class "volumeBindingMode") "WaitForFirstConsumer") (ne $phase "Bound") }}
---
# The class binds a claim only once a pod uses it, and until then `helm --wait` would not return.
apiVersion: batch/v1
kind: Job
metadata:
  name: kimo-bind-workspaces-{{ .Release.Revision }}
  namespace: {{ quote $namespace }}
spec:
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000}
      volumes: [{name: workspaces, persistentVolumeClaim: {claimName: kimo-workspaces}}]
      containers:
        - name: bind
          image: {{ coalesce .Values.settings.KIMO_HELPER_IMAGE .Values.settings.KIMO_DEFAULT_IMAGE "python:3.13-slim" | quote }}
          command: [sh, -c, ":"]
          resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 32Mi}}
          securityContext: {{- include "kimo.containerSecurity" . | nindent 12 }}
          volumeMounts: [{name: workspaces, mountPath: /workspaces}]
{{- end }}
{{- end }}
