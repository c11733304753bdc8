{{- if and .Values.createNamespaces (not .Values.workloads.podSecurity) }}
{{- $namespace := include "kimo.workloadsNamespace" . }}
{{- $advice := "To allow that, set the chart's workloads.podSecurity to baseline." }}
# The namespace is at `baseline`, for root in a user namespace or a sandboxed runtime. This policy holds all other
# pods to what `restricted` adds.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $namespace }}-restricted
spec:
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote $namespace }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
  matchConditions:
    - name: shares-the-nodes-users-and-kernel
      expression: object.spec.?hostUsers.orValue(true) && object.spec.?runtimeClassName.orValue('') == ''
  variables:
    - name: containers
      expression: >-
        object.spec.containers.map(c, dyn(c)) + object.spec.?initContainers.orValue([]).map(c, dyn(c))
        + object.spec.?ephemeralContainers.orValue([]).map(c, dyn(c))
    # Kimo's own containers may be root, to save and remove the files of a workspace's other users.
    - name: isHelperPod
      expression: "!(object.metadata.?labels[?'kimo.dev/role'].orValue('main') in ['main', 'setup'])"
    - name: workloadContainers
      expression: variables.containers.filter(c, !variables.isHelperPod && c.name != 'chown')
  validations:
    - expression: >-
        variables.workloadContainers.all(c,
          c.?securityContext.?runAsNonRoot.or(object.spec.?securityContext.?runAsNonRoot).orValue(false)
          && c.?securityContext.?runAsUser.or(object.spec.?securityContext.?runAsUser).orValue(1) != 0)
      message: Root needs a user namespace or a RuntimeClass. {{ $advice }}
    - expression: >-
        variables.containers.all(c,
          !c.?securityContext.?allowPrivilegeEscalation.orValue(true)
          && 'ALL' in c.?securityContext.?capabilities.?drop.orValue([])
          && c.?securityContext.?capabilities.?add.orValue([]).all(name, name in
            ['NET_BIND_SERVICE', 'CHOWN', 'DAC_OVERRIDE', 'FOWNER', 'FSETID', 'SETGID', 'SETUID']))
        && variables.workloadContainers.all(c,
          c.?securityContext.?capabilities.?add.orValue([]).all(name, name == 'NET_BIND_SERVICE'))
      message: Capabilities and setuid programs need a user namespace or a RuntimeClass. {{ $advice }}
    - expression: >-
        variables.containers.all(c,
          c.?securityContext.?seccompProfile.?type.or(object.spec.?securityContext.?seccompProfile.?type).hasValue())
      message: Each container needs a seccomp profile. {{ $advice }}
    - expression: >-
        object.spec.?volumes.orValue([]).all(v,
          has(v.persistentVolumeClaim) || has(v.emptyDir) || has(v.secret) || has(v.configMap) || has(v.projected)
          || has(v.downwardAPI) || has(v.ephemeral) || has(v.csi) || has(v.image))
      message: A volume is of a type that Pod Security `restricted` refuses. {{ $advice }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $namespace }}-restricted
spec:
  policyName: {{ $namespace }}-restricted
  validationActions: [Deny]
{{- end }}
