"""Address ranges that neither a workload nor a webhook may reach, and the public registries."""

EVERYWHERE = ("0.0.0.0/0", "2000::/3")
# Where clouds serve a node's credentials: link-local ranges, and further addresses of AWS and Azure.
METADATA = ("169.254.0.0/16", "fe80::/10", "fd00:ec2::254/128", "fd00:ec2::23/128", "168.63.129.16/32")
PRIVATE = (
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "172.16.0.0/12"),
    *("192.0.0.0/24", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3"),
)
# Kimo reads images from these, unless KIMO_SOURCE_REGISTRIES names others.
PUBLIC_REGISTRIES = (
    *("docker.io", "ghcr.io", "quay.io", "gcr.io", "mirror.gcr.io", "registry.k8s.io", "public.ecr.aws"),
    *("mcr.microsoft.com", "registry.gitlab.com", "registry.access.redhat.com"),
    *("nvcr.io", "cgr.dev", "lscr.io"),
)


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
