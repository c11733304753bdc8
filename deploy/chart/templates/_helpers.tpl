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

{{- define "kimo.hasEgressFilter" -}}
{{ if and (dig "egress" "replicas" 0 .Values.processes) (not .Values.accessOnly) }}true{{ end }}
{{- end }}

{{- define "kimo.host" -}}
{{ (urlParse .Values.publicUrl).hostname | lower }}
{{- end }}

{{- define "kimo.domain" -}}
{{ .Values.domain | lower | trimPrefix "*" | trimAll "." }}
{{- end }}

{{/* The labels of all of Kimo's own pods. Workloads' network policies admit pods by the first. */}}
{{- define "kimo.releaseLabels" -}}
app.kubernetes.io/name: kimo
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the context and a process name. */}}
{{- define "kimo.labels" -}}
{{ include "kimo.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the context and the name of a bundled server. */}}
{{- define "kimo.serverLabels" -}}
app.kubernetes.io/name: {{ last . }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- end }}

{{- define "kimo.generatedSecret" -}}
{{ .Release.Name }}-generated
{{- end }}

{{- define "kimo.objectsFolder" -}}
/srv/objects
{{- end }}

{{- define "kimo.setupArguments" -}}
[manage, setup, --no-secrets{{ if not .Values.demos }}, --no-demos{{ end }}{{ if .Values.bundled.enabled }}, --wait{{ end }}]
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
KIMO_WORKSPACE_CLAIM: {{ with .Values.workloads.workspaces }}{{ ternary (.existingClaim | default "kimo-workspaces") "none" .enabled | quote }}{{ end }}
KIMO_WEB_ADDRESS: {{ .Release.Name }}-web:8000
KIMO_EGRESS_ADDRESS: {{ include "kimo.hasEgressFilter" . | empty | ternary "" (printf "%s-egress.%s.svc" .Release.Name .Release.Namespace) | quote }}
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
  {{- if $.Values.bundled.enabled }}
  - secretRef: {name: {{ include "kimo.generatedSecret" $ }}}
  - secretRef: {name: {{ $.Values.secret | quote }}, optional: true}
  {{- else }}
  - secretRef: {name: {{ $.Values.secret | quote }}}
  {{- end }}
env:
  {{- if not $.Values.bundled.enabled }}
  {{- /* These keys are required: without one, each pod would silently use a default in its own home. */}}
  {{- range include "kimo.neededKeys" $ | splitList " " }}
  - {name: {{ . }}, valueFrom: {secretKeyRef: {name: {{ $.Values.secret | quote }}, key: {{ . }}}}}
  {{- end }}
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
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  {{- if $process.hasLowPorts }}
  sysctls: [{name: net.ipv4.ip_unprivileged_port_start, value: "0"}]
  {{- end }}
{{- if $.Values.bundled.enabled }}
# The pods share the ReadWriteOnce claim for objects, so they must share a node.
affinity:
  podAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - topologyKey: kubernetes.io/hostname
        labelSelector:
          matchLabels: {{- include "kimo.releaseLabels" $ | nindent 12 }}
{{- end }}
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
  {{- if $.Values.bundled.enabled }}
  - {name: objects, persistentVolumeClaim: {claimName: {{ $.Release.Name }}-objects}}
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
  {{- if .Values.bundled.enabled }}
  - {name: objects, mountPath: {{ include "kimo.objectsFolder" . }}}
  {{- end }}
  {{- range .Values.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/*
Takes the context and a path. The probes check only their own process, so an outage elsewhere makes no pod unready or
restart.
*/}}
{{- define "kimo.probes" -}}
{{- $values := (first .).Values.probes }}
{{- $probe := printf "httpGet: {path: %s, port: http}, timeoutSeconds: %d" (last .) (int $values.timeout) -}}
startupProbe: { {{- $probe }}, periodSeconds: 2, failureThreshold: {{ div $values.startup 2 }}}
readinessProbe: { {{- $probe }}, periodSeconds: 5}
livenessProbe: { {{- $probe }}, periodSeconds: 15, failureThreshold: 4}
{{- end }}
