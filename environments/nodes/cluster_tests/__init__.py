"""Tests that Kimo runs on its Kubernetes cluster, to find out what the API server cannot tell."""
