# A namespace for the pods that build Containerfiles, so that the one for workloads can stay `restricted`.
# Set KIMO_BUILD_NAMESPACE to it. See docs/builds.md.
apiVersion: v1
kind: Namespace
metadata:
  name: kimo-builds
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kimo
  namespace: kimo-builds
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, patch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create, delete, list, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kimo
  namespace: kimo-builds
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kimo
subjects:
  - kind: ServiceAccount
    name: kimo
    namespace: kimo
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kimo-default-deny
  namespace: kimo-builds
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
