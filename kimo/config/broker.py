"""Translates KIMO_REDIS_URL, which follows redis-py's rules, into a broker URL for Celery."""

from urllib.parse import parse_qsl, quote, urlencode, urlsplit


def url(redis_url: str) -> str:
    """Return the URL by which Celery reaches the same server and database as redis-py does by this one."""
    given = urlsplit(redis_url)
    options = dict(parse_qsl(given.query))
    user = given.username or quote(options.get("username", ""), safe="")
    password = given.password or quote(options.get("password", ""), safe="")
    login = f"{user}:{password}@" if user or password else ""
    if given.scheme == "unix":
        return f"redis+socket://{login}{given.path}?virtual_host={options.get('db', 0)}"
    address, database = given.netloc.rpartition("@")[2], options.get("db") or given.path.strip("/") or 0
    if given.scheme == "redis":
        return f"redis://{login}{address}/{database}"
    # Unless it is told to, Celery checks no certificate.
    tls = {"ssl_cert_reqs": "required"} | {name: options[name] for name in options if name.startswith("ssl_")}
    return f"rediss://{login}{address}/{database}?{urlencode(tls)}"
