apiVersion: v2
name: kimo
description: A self-hosted control plane for on-demand compute on Kubernetes
version: 0.1.0
appVersion: 0.1.0
# Kimo needs 1.33 for the meter's `nodes/pods` permission, and to resize a pod in place.
kubeVersion: ">=1.33.0-0"
