{{- /* Takes the context, and a namespace or "" for the cluster. */}}
{{- define "kimo.binding" -}}
{{- $ := first . -}}
{{- $kind := empty (last .) | ternary "ClusterRole" "Role" -}}
{{- $name := empty (last .) | ternary (printf "%s-%s" $.Release.Namespace $.Release.Name) $.Release.Name -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {name: {{ quote $name }}{{ with last . }}, namespace: {{ quote . }}{{ end }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $.Release.Name }}, namespace: {{ quote $.Release.Namespace }}}
{{- end -}}

# Kimo's ServiceAccount has no permissions in its own namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}
  namespace: {{ include "kimo.workloadsNamespace" . | quote }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, delete, list, patch, watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [create, get]}
  - {apiGroups: [""], resources: [pods/ephemeralcontainers, pods/resize], verbs: [patch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [create, delete, list]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [""], resources: [secrets], verbs: [create, patch]}
  - {apiGroups: [""], resources: [services], verbs: [create, delete, patch]}
  - {apiGroups: [apps], resources: [deployments], verbs: [create, delete, get, update]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create, delete, list, patch]}
  {{- if .Values.accessOnly }}
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [kimo-meter], verbs: [create]}
  {{- end }}
---
{{ include "kimo.binding" (list . (include "kimo.workloadsNamespace" .)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Namespace }}-{{ .Release.Name }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch, watch]}
  {{- if .Values.accessOnly }}
  # `kimo up` runs the meters itself.
  - {apiGroups: [""], resources: [nodes/pods, nodes/stats], verbs: [get]}
  {{- end }}
---
{{ include "kimo.binding" (list . "") }}
{{- if .Values.builds.enabled }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}
  namespace: {{ include "kimo.buildsNamespace" . | quote }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, delete, list]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [create, get]}
  - {apiGroups: [""], resources: [secrets], verbs: [create, patch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create, delete, list, patch]}
---
{{ include "kimo.binding" (list . (include "kimo.buildsNamespace" .)) }}
{{- end }}
