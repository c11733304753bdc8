# A meter on each node. See docs/metering.md for the image, the address and the Secret.
apiVersion: v1
kind: Namespace
metadata:
  name: kimo-meter
  labels:
    # Its log must outlast its pod, so it is on the node's disk, which the stricter levels forbid.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kimo-meter
  namespace: kimo-meter
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kimo-meter
rules:
  - apiGroups: [""]
    resources: [nodes/pods]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kimo-meter
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kimo-meter
subjects:
  - kind: ServiceAccount
    name: kimo-meter
    namespace: kimo-meter
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kimo-meter
  namespace: kimo-meter
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kimo-meter
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kimo-meter
    spec:
      serviceAccountName: kimo-meter
      tolerations:
        - operator: Exists
      containers:
        - name: meter
          image: kimo
          command: [kimo, serve, meter]
          env:
            - {name: KIMO_HOME, value: /var/lib/kimo-meter}
            - {name: KIMO_NAMESPACE, value: kimo}
            - {name: KIMO_METER_URL, value: "http://kimo.kimo.svc:8080"}
            - {name: KIMO_METER_TOKEN, valueFrom: {secretKeyRef: {name: kimo-meter, key: token}}}
            - {name: KIMO_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: KIMO_NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          resources:
            requests: {cpu: 20m, memory: 96Mi}
            limits: {memory: 256Mi}
          securityContext:
            runAsUser: 0  # The kubelet makes the folder, as root.
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: log, mountPath: /var/lib/kimo-meter}
      volumes:
        - name: log
          hostPath: {path: /var/lib/kimo-meter, type: DirectoryOrCreate}
