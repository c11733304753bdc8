{{- /* Takes the context, and the name and namespace of a ServiceAccount that may only read the kubelets' pods and stats. */}}
{{- define "kimo.meterAccess" -}}
{{- $role := printf "%s-%s-meter" (first .).Release.Namespace (first .).Release.Name -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ index . 1 }}
  namespace: {{ quote (last .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
rules:
  - {apiGroups: [""], resources: [nodes/pods, nodes/stats], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ index . 1 }}, namespace: {{ quote (last .) }}}
{{- end }}

{{- if .Values.accessOnly }}
# `kimo up` runs the meters itself, and shows this account's token to a kubelet that it cannot verify.
{{ include "kimo.meterAccess" (list . "kimo-meter" (include "kimo.workloadsNamespace" .)) }}
{{- else if .Values.meter.enabled }}
{{- $name := printf "%s-meter" .Release.Name }}
{{- $namespace := include "kimo.meterNamespace" . }}
{{- $authority := .Values.meter.kubeletAuthority }}
{{- $hasPem := contains "BEGIN CERTIFICATE" $authority }}
{{- range list .Release.Namespace $namespace }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ quote . }}
data:
  token: {{ include "kimo.meterToken" $ | b64enc }}
  {{- if $hasPem }}
  authority: {{ b64enc $authority }}
  {{- end }}
---
{{- end }}
{{ include "kimo.meterAccess" (list . $name $namespace) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
spec:
  selector:
    matchLabels: {{- include "kimo.labels" (list . "meter") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kimo.labels" (list . "meter") | nindent 8 }}
      annotations:
        kimo.dev/meter-token: {{ include "kimo.meterToken" . | sha256sum | quote }}
    spec:
      {{- include "kimo.pulling" . | nindent 6 }}
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      nodeSelector: {{ toJson .Values.meter.nodeSelector }}
      tolerations: {{ toJson .Values.meter.tolerations }}
      # The meter runs as root, because the kubelet creates the hostPath folder as root.
      securityContext: {runAsUser: 0}
      volumes:
        - {name: home, hostPath: {path: /var/lib/{{ $namespace }}, type: DirectoryOrCreate}}
        # A kubelet whose certificate cannot be verified is shown only this token.
        - {name: kubelet-token, projected: {sources: [{serviceAccountToken: {path: token, expirationSeconds: 600}}]}}
        {{- if $hasPem }}
        - {name: kubelet, secret: {secretName: {{ $name }}, items: [{key: authority, path: authority.pem}]}}
        {{- end }}
      containers:
        - name: meter
          image: {{ .Values.image | quote }}
          args: [serve, meter]
          ports: [{name: http, containerPort: 8081}]
          resources: {{ toJson .Values.meter.resources }}
          securityContext: {{- include "kimo.containerSecurity" . | nindent 12 }}
          {{- include "kimo.probes" (list . "/healthz") | nindent 10 }}
          volumeMounts:
            - {name: home, mountPath: /var/lib/kimo}
            - {name: kubelet-token, mountPath: /var/run/kimo, readOnly: true}
            {{- if $hasPem }}
            - {name: kubelet, mountPath: /etc/kimo, readOnly: true}
            {{- end }}
          env:
            - {name: KIMO_HOME, value: /var/lib/kimo}
            - {name: KIMO_LOG_FORMAT, value: {{ .Values.logFormat }}}
            - {name: KIMO_BIND, value: 0.0.0.0}
            - {name: KIMO_PROBE_PORT, value: "8081"}
            - {name: KIMO_NAMESPACE, value: {{ include "kimo.workloadsNamespace" . | quote }}}
            - {name: KIMO_METER_URL, value: "http://{{ .Release.Name }}-gateway.{{ .Release.Namespace }}.svc"}
            - {name: KIMO_METER_TOKEN, valueFrom: {secretKeyRef: {name: {{ $name }}, key: token}}}
            - {name: KIMO_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: KIMO_NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: KIMO_KUBELET_TOKEN_FILE, value: /var/run/kimo/token}
            {{- if $hasPem }}
            - {name: KIMO_KUBELET_CA, value: /etc/kimo/authority.pem}
            {{- end }}
            {{- with .Values.settings.KIMO_METER_INTERVAL_S }}
            - {name: KIMO_METER_INTERVAL_S, value: {{ quote . }}}
            {{- end }}
{{- end }}
