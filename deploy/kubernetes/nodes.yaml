# Lets Kimo see the health of nodes, and cordon them. Change the namespace to that of its ServiceAccount.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kimo-nodes
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, patch, watch]
  # For the meters that `kimo up` runs. With a meter on each node, leave it out.
  - apiGroups: [""]
    resources: [nodes/pods]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kimo-nodes
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kimo-nodes
subjects:
  - kind: ServiceAccount
    name: kimo
    namespace: kimo
