{{- /* These objects ignore accessOnly, which stops Kimo for a restore and must leave its database running. */}}
{{- if .Values.bundled.enabled }}
{{- $secret := include "kimo.generatedSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $secret).data | default dict }}
{{- $generated := dict }}
{{- range $key, $length := dict "KIMO_SECRET_KEY" 50 "KIMO_ADMIN_PASSWORD" 20 "KIMO_API_KEY" 40 "POSTGRES_PASSWORD" 32 "VALKEY_PASSWORD" 32 }}
{{- $_ := set $generated $key (get $kept $key | b64dec | default (randAlphaNum $length)) }}
{{- end }}
{{- $_ := set $generated "KIMO_DATABASE_URL" (printf "postgresql://kimo:%s@%s-postgres:5432/kimo" $generated.POSTGRES_PASSWORD .Release.Name) }}
{{- $_ := set $generated "KIMO_REDIS_URL" (printf "redis://:%s@%s-valkey:6379/0" $generated.VALKEY_PASSWORD .Release.Name) }}
{{- $_ := set $generated "KIMO_OBJECTS" (include "kimo.objectsFolder" .) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $secret }}
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    # The Secret survives an uninstall with the claims, because its key decrypts what the database holds.
    helm.sh/resource-policy: keep
data:
  {{- range $key, $value := $generated }}
  {{ $key }}: {{ b64enc $value | quote }}
  {{- end }}

{{- range $name := list "postgres" "objects" }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $.Values.bundled.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources: {requests: {storage: {{ (get $.Values.bundled $name).size }}}}
{{- end }}

{{- range $name, $port := dict "postgres" 5432 "valkey" 6379 }}
{{- $values := get $.Values.bundled $name }}
{{- $labels := include "kimo.serverLabels" (list $ $name) }}
{{- $isPostgres := eq $name "postgres" }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports: [{name: {{ $name }}, port: {{ $port }}}]
---
# Unlike a Deployment, a StatefulSet never starts a second server while the first is still stopping.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ $.Release.Name }}-{{ $name }}
  # With the default policy, an upgrade would not replace a pod that has never become ready.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        kimo.dev/password: {{ get $generated (printf "%s_PASSWORD" (upper $name)) | sha256sum | quote }}
    spec:
      {{- include "kimo.pulling" $ | nindent 6 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      nodeSelector: {{ toJson $.Values.nodeSelector }}
      tolerations: {{ toJson $.Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: {{ int $values.user }}
        runAsGroup: {{ int $values.user }}
        fsGroup: {{ int $values.user }}
        fsGroupChangePolicy: OnRootMismatch
      {{- if $isPostgres }}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: {{ $.Release.Name }}-postgres}}
        - {name: tmp, emptyDir: {sizeLimit: 16Mi}}
      {{- end }}
      containers:
        - name: {{ $name }}
          image: {{ $values.image | quote }}
          command:
            - sh
            - -euc
            - {{ $.Files.Get (printf "files/%s.sh" $name) | toJson }}
          ports: [{name: {{ $name }}, containerPort: {{ $port }}}]
          resources: {{ toJson $values.resources }}
          securityContext: {{- include "kimo.containerSecurity" $ | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - {name: ADDRESS, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: PASSWORD, valueFrom: {secretKeyRef: {name: {{ $secret }}, key: {{ upper $name }}_PASSWORD}}}
            {{- if $isPostgres }}
            - {name: PGPORT, value: {{ quote $port }}}
            - {name: PGDATA, value: /data/postgres}
            - {name: PGHOST, value: /tmp}
            - {name: PGUSER, value: kimo}
            {{- else }}
            - {name: PORT, value: {{ quote $port }}}
            {{- end }}
          {{- if $isPostgres }}
          volumeMounts: [{name: data, mountPath: /data}, {name: tmp, mountPath: /tmp}]
          # There is no liveness probe, because a restart would only prolong a recovery.
          readinessProbe:
            exec: {command: [pg_isready, --timeout=0]}
            periodSeconds: 5
            timeoutSeconds: {{ $.Values.probes.timeout }}
            failureThreshold: 6
          # On SIGTERM, PostgreSQL would wait for every client to disconnect.
          lifecycle: {preStop: {exec: {command: [sh, -c, kill -INT 1]}}}
          {{- else }}
          readinessProbe: {tcpSocket: {port: {{ $name }}}, periodSeconds: 5, timeoutSeconds: {{ $.Values.probes.timeout }}}
          {{- end }}
{{- if $.Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
spec:
  podSelector:
    matchLabels: {{- $labels | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: {{ $port }}}]
      from:
        - podSelector:
            matchLabels: {{- include "kimo.releaseLabels" $ | nindent 14 }}
{{- end }}
{{- end }}
{{- end }}
