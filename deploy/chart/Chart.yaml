apiVersion: v2
name: kimo
description: A self-hosted control plane for on-demand compute on Kubernetes
version: 0.1.0
appVersion: 0.1.0
# The meter's right to `nodes/pods`, and resizing a pod in place.
kubeVersion: ">=1.33.0-0"
