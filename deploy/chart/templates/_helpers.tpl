{{- define "kimo.workloadsNamespace" -}}
{{ .Values.workloads.namespace | default (printf "%s-workloads" .Release.Namespace) }}
{{- end }}

{{- define "kimo.buildsNamespace" -}}
{{ .Values.builds.namespace | default (printf "%s-builds" .Release.Namespace) }}
{{- end }}

{{- define "kimo.meterNamespace" -}}
{{ .Values.meter.namespace | default (printf "%s-meter" .Release.Namespace) }}
{{- end }}

{{- define "kimo.hasMeter" -}}
{{ if and .Values.meter.enabled (not .Values.accessOnly) }}true{{ end }}
{{- end }}

{{- define "kimo.host" -}}
{{ (urlParse .Values.publicUrl).hostname | lower }}
{{- end }}

{{- define "kimo.domain" -}}
{{ .Values.domain | lower | trimPrefix "*" | trimAll "." }}
{{- end }}

{{/* Takes the context and a process name. Workloads' network policies admit pods by the first label. */}}
{{- define "kimo.labels" -}}
app.kubernetes.io/name: kimo
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Returns the meter's token. A generated token is stored in the values, so that all templates get the same one. */}}
{{- define "kimo.meterToken" -}}
{{- if not .Values.meter.token }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (printf "%s-meter" .Release.Name) }}
{{- $_ := set .Values.meter "token" (dig "data" "token" "" $kept | b64dec | default (randAlphaNum 48)) }}
{{- end }}
{{- .Values.meter.token }}
{{- end }}

{{- define "kimo.neededKeys" -}}
KIMO_SECRET_KEY KIMO_DATABASE_URL KIMO_REDIS_URL KIMO_OBJECTS
{{- end }}

{{/* The settings that follow from the chart's values. */}}
{{- define "kimo.ownSettings" -}}
KIMO_RUNTIME: kubernetes
KIMO_HOME: /var/lib/kimo
KIMO_SPOOL: /var/spool/kimo
KIMO_PUBLIC_URL: {{ .Values.publicUrl | quote }}
KIMO_DOMAIN: {{ include "kimo.domain" . | quote }}
KIMO_LOG_FORMAT: {{ .Values.logFormat }}
KIMO_TRUSTED_PROXIES: {{ join "," .Values.trustedProxies | quote }}
KIMO_CLUSTER_NETWORKS: {{ join "," .Values.clusterNetworks | quote }}
KIMO_NAMESPACE: {{ include "kimo.workloadsNamespace" . | quote }}
KIMO_GATEWAY_NAMESPACE: {{ .Release.Namespace | quote }}
KIMO_BUILD_NAMESPACE: {{ ternary (include "kimo.buildsNamespace" .) "" .Values.builds.enabled | quote }}
KIMO_WORKSPACE_CLAIM: {{ .Values.workloads.workspaces.existingClaim | default "kimo-workspaces" | quote }}
KIMO_WEB_ADDRESS: {{ .Release.Name }}-web:8000
KIMO_BIND: 0.0.0.0
KIMO_PORT: "8080"
KIMO_PROBE_PORT: "8081"
KIMO_STOP_DELAY_S: {{ .Values.stop.delay | quote }}
KIMO_STOP_GRACE_S: {{ .Values.stop.grace | quote }}
{{- end }}

{{/*
Takes the context, and a process's own settings. Settings are in the pod spec and not in a ConfigMap,
so that a change restarts the pod, and so that the set-up job of an upgrade has the new values.
*/}}
{{- define "kimo.environment" -}}
{{- $ := first . -}}
envFrom:
  - secretRef: {name: {{ $.Values.secret | quote }}}
env:
  {{- /* These keys are required: without one, each pod would silently use a default in its own home. */}}
  {{- range include "kimo.neededKeys" $ | splitList " " }}
  - {name: {{ . }}, valueFrom: {secretKeyRef: {name: {{ $.Values.secret | quote }}, key: {{ . }}}}}
  {{- end }}
  {{- range $name, $value := merge (dict) (last .) (include "kimo.ownSettings" $ | fromYaml) $.Values.settings }}
  {{- $text := kindIs "string" $value | ternary $value (toJson $value) }}
  - {name: {{ $name }}, value: {{ replace "$" "$$" $text | quote }}}
  {{- end }}
{{- end }}

{{- define "kimo.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "kimo.pulling" -}}
imagePullSecrets: [{{ range .Values.imagePullSecrets }}{name: {{ quote . }}}, {{ end }}]
{{- end }}

{{/* Takes the context and a process's values. */}}
{{- define "kimo.pod" -}}
{{- $ := first . -}}
{{- $process := last . -}}
{{ include "kimo.pulling" $ }}
# A Service named kimo would set KIMO_PORT.
enableServiceLinks: false
securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001}
nodeSelector: {{ $process.nodeSelector | default $.Values.nodeSelector | toJson }}
tolerations: {{ $process.tolerations | default $.Values.tolerations | toJson }}
volumes:
  - {name: home, emptyDir: {sizeLimit: 64Mi}}
  - {name: tmp, emptyDir: {sizeLimit: 1Gi}}
  - name: spool
    {{- if and $process.spools $.Values.spool.storageClass }}
    ephemeral:
      volumeClaimTemplate:
        spec:
          accessModes: [ReadWriteOnce]
          storageClassName: {{ $.Values.spool.storageClass | quote }}
          resources: {requests: {storage: {{ $.Values.spool.size }}}}
    {{- else }}
    emptyDir: {sizeLimit: {{ $.Values.spool.size }}}
    {{- end }}
  {{- range $.Values.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "kimo.container" -}}
image: {{ .Values.image | quote }}
securityContext: {{- include "kimo.containerSecurity" . | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: home, mountPath: /var/lib/kimo}
  - {name: tmp, mountPath: /tmp}
  - {name: spool, mountPath: /var/spool/kimo}
  {{- range .Values.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* Takes a path. The probes check only their own process, so an outage elsewhere makes no pod unready or restart. */}}
{{- define "kimo.probes" -}}
startupProbe: {httpGet: {path: {{ . }}, port: http}, periodSeconds: 2, timeoutSeconds: 10, failureThreshold: 90}
readinessProbe: {httpGet: {path: {{ . }}, port: http}, periodSeconds: 5, timeoutSeconds: 5}
livenessProbe: {httpGet: {path: {{ . }}, port: http}, periodSeconds: 15, timeoutSeconds: 10, failureThreshold: 4}
{{- end }}
