"""A stand-in node. It speaks to the API server as a kubelet does, and knows nothing of Kimo."""
