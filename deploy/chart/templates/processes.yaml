{{- if not .Values.accessOnly }}
{{- range $name, $values := .Values.processes }}
{{- $isFilter := eq $name "egress" }}
{{- if or (not $isFilter) $values.replicas }}
{{- $labels := include "kimo.labels" (list $ $name) }}
{{- $port := get (dict "web" 8000 "gateway" 8080) $name }}
{{- $own := eq $name "web" | ternary (dict "KIMO_WEB_ADDRESS" "0.0.0.0:8000") dict }}
{{- $annotations := merge (dict) ($values.podAnnotations | default dict) $.Values.podAnnotations }}
{{- $hearsMeters := and (eq $name "web") (include "kimo.hasMeter" $) }}
{{- if $hearsMeters }}{{ $_ := set $annotations "kimo.dev/meter-token" (include "kimo.meterToken" $ | sha256sum) }}{{ end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $values.replicas }}
  progressDeadlineSeconds: {{ add 600 (mul 2 $.Values.probes.startup) }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{ toJson $annotations }}
    spec:
      {{- include "kimo.pod" (list $ (merge (dict "spools" (eq $name "porter") "hasLowPorts" $isFilter) $values)) | nindent 6 }}
      serviceAccountName: {{ $.Release.Name }}
      # Beat and the courier never call Kubernetes.
      automountServiceAccountToken: {{ not (has $name (list "beat" "courier")) }}
      terminationGracePeriodSeconds: {{ or $isFilter (not (empty $port)) | ternary (add $.Values.stop.delay $.Values.stop.grace 5) 30 }}
      {{- if $isFilter }}
      # A workload's host name is then looked up as it is, and not first in each of the cluster's domains.
      dnsConfig: {options: [{name: ndots, value: "1"}]}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      {{- if $.Values.bundled.enabled }}
      # No hook can set up a database that the release itself starts, so the pods do it, one at a time.
      initContainers:
        - name: setup
          args: {{ include "kimo.setupArguments" $ }}
          resources: {{ toJson $values.resources }}
          {{- include "kimo.container" $ | nindent 10 }}
          {{- include "kimo.environment" (list $ dict) | nindent 10 }}
      {{- end }}
      containers:
        - name: {{ $name }}
          args: [serve, {{ $name }}]
          ports: [{name: http, containerPort: {{ $port | default 8081 }}}]
          resources: {{ toJson $values.resources }}
          {{- include "kimo.container" $ | nindent 10 }}
          {{- include "kimo.probes" (list $ (eq $name "gateway" | ternary "/.kimo/healthz" "/healthz")) | nindent 10 }}
          {{- include "kimo.environment" (list $ $own) | nindent 10 }}
            {{- if $hearsMeters }}
            - {name: KIMO_METER_TOKEN, valueFrom: {secretKeyRef: {name: {{ $.Release.Name }}-meter, key: token}}}
            {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
