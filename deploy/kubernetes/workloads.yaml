# What Kimo needs in the namespace where its workloads run. See docs/kubernetes.md.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kimo
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kimo
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, list, patch, watch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
  - apiGroups: [""]
    resources: [pods/resize]
    verbs: [patch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, delete, list]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, patch]
  - apiGroups: [""]
    resources: [services]
    verbs: [create, delete, patch]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [create, delete, get, update]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create, delete, list, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kimo
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kimo
subjects:
  - kind: ServiceAccount
    name: kimo
---
# Each pod has a policy of its own. This one closes a pod in the moments when it has none.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kimo-default-deny
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/managed-by: kimo
  policyTypes: [Ingress, Egress]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kimo-workspaces
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 50Gi
