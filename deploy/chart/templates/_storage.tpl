{{/* Takes a class's name, or "" for the cluster's default. Returns that StorageClass as JSON, or {} if there is none. */}}
{{- define "kimo.storageClass" -}}
{{- $name := . }}
{{- $found := dict }}
{{- range (lookup "storage.k8s.io/v1" "StorageClass" "" "").items }}
{{- $isDefault := eq (dig "annotations" "storageclass.kubernetes.io/is-default-class" "" .metadata) "true" }}
{{- /* Of several default classes, Kubernetes takes the newest. */}}
{{- $isNewer := gt .metadata.creationTimestamp (dig "metadata" "creationTimestamp" "" $found) }}
{{- if or (eq .metadata.name $name) (and (not $name) $isDefault $isNewer) }}{{ $found = . }}{{ end }}
{{- end }}
{{- toJson $found }}
{{- end }}

{{/*
Takes a claim's namespace, name, class and access mode, and `advice`. Fails if the claim does not exist yet and could
never bind: no volume is waiting for it, and there is no such class, or one that is known not to offer the mode.
*/}}
{{- define "kimo.requireBindable" -}}
{{- if not (lookup "v1" "PersistentVolumeClaim" .namespace .name) }}
{{- $class := include "kimo.storageClass" .class | fromJson }}
{{- $className := dig "metadata" "name" .class $class }}
{{- $hasVolume := false }}
{{- range (lookup "v1" "PersistentVolume" "" "").items }}
{{- if and (eq (.spec.storageClassName | default "") $className) (has $.mode .spec.accessModes) (ne .status.phase "Bound") }}
{{- $hasVolume = true }}
{{- end }}
{{- end }}
{{- $oneNodeOnly := list "rancher.io/local-path" "kubernetes.io/aws-ebs" "ebs.csi.aws.com" "ebs.csi.eks.amazonaws.com" "kubernetes.io/gce-pd" "pd.csi.storage.gke.io" "kubernetes.io/azure-disk" "disk.csi.azure.com" }}
{{- if $hasVolume }}
{{- else if not $class }}
{{- fail (printf "The claim %s would never bind, because the cluster has no %s. %s" .name (empty .class | ternary "default storage class" (print "storage class " .class)) .advice) }}
{{- else if and (eq .mode "ReadWriteMany") (has $class.provisioner $oneNodeOnly) }}
{{- fail (printf "The claim %s would never bind, because the storage class %s does not offer ReadWriteMany. %s" .name $className .advice) }}
{{- end }}
{{- end }}
{{- end }}
