import errno
import socket


def require_free_port(host: str, port: int, setting: str = "KIMO_PORT") -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SystemExit(
                f"Port {port} is already in use. Stop what listens there, or set {setting}."
            ) from None
        raise SystemExit(
            f"Kimo cannot listen on {host}:{port}: {error}. See KIMO_BIND and {setting}."
        ) from None
