"""Chooses how the local node runs pods: in containers if a trial container works, and else as processes."""

import asyncio
import logging
import os
import sys
from pathlib import Path

from environments.runtime.local import isolation_fixes
from environments.runtime.local.engine import Engine
from environments.runtime.local.plain import PlainEngine
from kimo import config
from kimo.config import builds
from kimo.stack import programs
from kimo.stack.home import Home

PACKAGE = Path(config.__file__).parents[1]

log = logging.getLogger(__name__)


def choose(home: Home, runner: asyncio.Runner) -> Engine:
    """Return the engine. This may move the process into new namespaces, so it must have no threads yet."""
    cause: object = "they need Linux"
    if sys.platform == "linux":
        try:
            return _start_containers(home, runner)
        except OSError as error:
            cause = error.strerror or error
    isolation = isolation_fixes.describe_missing_isolation(cause, is_optional=config.isolation_is_optional())
    log.warning("Isolation: %s", isolation.summary)
    examples = next(each for each in (PACKAGE / "examples", PACKAGE.parent / "examples") if each.is_dir())
    return PlainEngine(isolation, home.folder("node"), home.workspaces, list(examples.rglob("app.py")))


def _start_containers(home: Home, runner: asyncio.Runner) -> Engine:
    """Start and return the container engine, fetching its tools. Raises OSError if containers fail."""
    from environments.runtime.local.containers import builtin
    from environments.runtime.local.containers.engine import ContainerEngine
    from environments.runtime.local.containers.resources import Programs

    def fetch_buildah() -> Path:
        try:
            return programs.fetch("buildah=1", used_at=builtin.BUILDAH_FOLDER).parent
        except SystemExit as failure:
            raise OSError(str(failure)) from None

    os.environ["KIMO_CACHE"] = str(programs.cache_folder())  # In a user namespace it would be root's.
    found = Programs(*programs.container_tools(), programs.builtin_image_tools(), fetch_buildah)
    engine = ContainerEngine(
        found, home.folder("node"), config.private_paths(), config.disk(), builds.architecture()
    )
    if sys.version_info < (3, 12):  # It would keep a thread for each child process.
        asyncio.set_child_watcher(watcher := asyncio.PidfdChildWatcher())
        watcher.attach_loop(runner.get_loop())
    runner.run(engine.start())
    return engine
