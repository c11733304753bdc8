import errno
import socket


def require_free_port(host: str, port: int, setting: str = "KIMO_PORT") -> None:
    """Exit with a message that names `setting` unless this process can listen on the port."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {port} is already in use. Stop what listens there, or set {setting}."
        else:
            message = f"Kimo cannot listen on {host}:{port}: {error}. See KIMO_BIND and {setting}."
        raise SystemExit(message) from None
