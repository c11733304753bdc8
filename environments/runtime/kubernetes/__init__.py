"""The production runtime. Nothing else imports the Kubernetes client."""
