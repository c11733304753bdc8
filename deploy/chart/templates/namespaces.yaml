{{- if .Values.createNamespaces }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ include "kimo.workloadsNamespace" . | quote }}
  labels:
    pod-security.kubernetes.io/enforce: {{ .Values.workloads.podSecurity | default "baseline" }}
  annotations:
    # The namespace survives an uninstall, because it holds users' workspaces and volumes.
    helm.sh/resource-policy: keep
{{- if .Values.builds.enabled }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ include "kimo.buildsNamespace" . | quote }}
  labels:
    pod-security.kubernetes.io/enforce: privileged
{{- end }}
{{- if include "kimo.hasMeter" . }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ include "kimo.meterNamespace" . | quote }}
  labels:
    # The meter's log must outlast its pod, so it is on a hostPath, which the stricter levels forbid.
    pod-security.kubernetes.io/enforce: privileged
{{- end }}
{{- end }}
