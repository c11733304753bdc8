{{- /* Validates what values.schema.json cannot check, or cannot explain in its errors. */}}

{{- /* Takes the context and a host, and returns its registered domain, within which hosts can share cookies. */}}
{{- define "kimo.registeredDomain" -}}
{{- $host := last . }}
{{- $suffixes := list `[^.]+` `(ac|co|com|edu|go|gov|ne|net|or|org)\.[a-z]{2}` }}
{{- range (first .).Values.publicSuffixes }}{{ $suffixes = append $suffixes (lower . | trimAll "." | regexQuoteMeta) }}{{ end }}
{{- regexFind (printf `[^.]+\.(%s)$` (join "|" $suffixes)) $host | default $host }}
{{- end }}

{{- $namespaces := list (include "kimo.workloadsNamespace" .) }}
{{- if .Values.builds.enabled }}{{ $namespaces = append $namespaces (include "kimo.buildsNamespace" .) }}{{ end }}
{{- if include "kimo.hasMeter" . }}{{ $namespaces = append $namespaces (include "kimo.meterNamespace" .) }}{{ end }}
{{- if not .Values.accessOnly }}{{ $namespaces = append $namespaces .Release.Namespace }}{{ end }}
{{- if ne (len $namespaces) (len (uniq $namespaces)) }}
{{- fail "Kimo, its workloads, its builds and its meter each need a namespace of their own: whoever can create pods in one can read its Secrets." }}
{{- end }}

{{- if not .Values.accessOnly }}
{{- if not .Values.image }}
{{- fail "Set image to the one that you built from deploy/Containerfile." }}
{{- end }}
{{- if not .Values.publicUrl }}
{{- fail "Set publicUrl to where users reach Kimo, such as https://kimo.example.com." }}
{{- end }}
{{- if not .Values.domain }}
{{- fail "Set domain to one for workloads alone, such as example.net." }}
{{- end }}

{{- $host := include "kimo.host" . }}
{{- $domain := include "kimo.domain" . }}
{{- $registered := include "kimo.registeredDomain" (list . $host) }}
{{- if or (eq $registered (include "kimo.registeredDomain" (list . $domain))) (hasSuffix (print "." $domain) $host) }}
{{- fail (printf "Workloads need a registered domain of their own: from under %s, they could set cookies for %s. If unrelated people register names under %s, add it to publicSuffixes." $domain $host $registered) }}
{{- end }}

{{- if and (or .Values.ingress.enabled .Values.httpRoute.parentRefs) (not .Values.trustedProxies) }}
{{- fail "Set trustedProxies to the CIDRs of the Ingress controller. Otherwise all visitors count as one, and share its limits." }}
{{- end }}

{{- $needed := include "kimo.neededKeys" . | splitList " " }}
{{- range keys .Values.settings }}
{{- if has . $needed }}
{{- fail (printf "%s belongs in the Secret %s, and not in settings." . $.Values.secret) }}
{{- else if or (eq . "KIMO_METER_TOKEN") (hasKey (include "kimo.ownSettings" $ | fromYaml) .) }}
{{- fail (printf "The chart sets %s itself. Take it out of settings, and see values.yaml." .) }}
{{- end }}
{{- end }}

{{- /* `helm template` sees no cluster, and so no namespace. */}}
{{- if lookup "v1" "Namespace" "" "kube-system" }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace .Values.secret).data | default dict }}
{{- $generated := lookup "v1" "Secret" .Release.Namespace (include "kimo.generatedSecret" .) }}
{{- if not .Values.bundled.enabled }}
{{- range $needed }}
{{- if not (get $data .) }}
{{- fail (printf "There must be a Secret %s in the namespace %s, with the key %s." $.Values.secret $.Release.Namespace .) }}
{{- end }}
{{- end }}
{{- if not (b64dec $data.KIMO_OBJECTS | trim | hasPrefix "s3://") }}
{{- fail "KIMO_OBJECTS must begin with s3://, since Kimo's pods share no folder." }}
{{- end }}
{{- else if and (not $generated) (not $data.KIMO_SECRET_KEY) (lookup "v1" "PersistentVolumeClaim" .Release.Namespace (printf "%s-postgres" .Release.Name)) }}
{{- fail (printf "The claim %s-postgres holds a database whose Secret %s is gone. Put its KIMO_SECRET_KEY in a Secret %s, or delete the claim to start afresh." .Release.Name (include "kimo.generatedSecret" .) .Values.secret) }}
{{- else if and $data.KIMO_OBJECTS (not (b64dec $data.KIMO_OBJECTS | trim | hasPrefix "s3://")) }}
{{- fail (printf "KIMO_OBJECTS must begin with s3://. For the bundled storage, take it out of the Secret %s." .Values.secret) }}
{{- end }}
{{- if and .Values.restored (or .Release.IsInstall (lookup "apps/v1" "Deployment" .Release.Namespace (printf "%s-web" .Release.Name))) }}
{{- fail "Set restored only for the upgrade that follows one with accessOnly. See docs/operations/backup.md." }}
{{- end }}
{{- end }}
{{- end }}

{{- if lookup "v1" "Namespace" "" "kube-system" }}
{{- with .Values.workloads.workspaces }}
{{- if and .enabled (not .existingClaim) }}
{{- $advice := "Under workloads.workspaces, set storageClass, or accessMode: ReadWriteOnce if one node runs all workloads, or enabled: false to do without environments." }}
{{- include "kimo.requireBindable" (dict "namespace" (include "kimo.workloadsNamespace" $) "name" "kimo-workspaces" "class" .storageClass "mode" .accessMode "advice" $advice) }}
{{- end }}
{{- end }}
{{- if .Values.bundled.enabled }}
{{- include "kimo.requireBindable" (dict "namespace" .Release.Namespace "name" (printf "%s-postgres" .Release.Name) "class" .Values.bundled.storageClass "mode" "ReadWriteOnce" "advice" "Set bundled.storageClass.") }}
{{- end }}
{{- end }}
