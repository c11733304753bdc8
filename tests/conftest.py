import gc
import os
import shutil
from contextlib import ExitStack, closing

import psycopg
import pytest
from django.conf import settings as django_settings
from django.contrib.contenttypes.management import create_contenttypes
from django.db import connection, transaction
from django.db.models.signals import post_migrate
from django.test import TransactionTestCase
from playwright.sync_api import sync_playwright

from environments.kinds.workspaces import timers
from environments.runtime import current
from kimo.core import redis
from kimo.core.child_processes import PidRegistry
from kimo.core.scheduling import controllers
from kimo.stack import servers
from kimo.stack.home import Home
from kimo.stack.supervisor import Supervisor
from projects.lifecycle import create_key, create_organization
from projects.models import ApiKey
from tests.cluster.cluster import Cluster, TestCluster, unavailable
from tests.cluster.proxy import FaultProxy
from tests.support import debian, tiers
from tests.support.api import Api
from tests.support.needs import need
from tests.support.package_index import PackageIndex
from tests.support.receiver import Receiver
from tests.support.runtimes import KubernetesRuntime, LocalRuntime
from tests.support.stack import Stack
from tests.support.waiting import eventually
from tests.support.workbench import Workbench

gc.set_threshold(50_000)  # Collecting less often saves CPU, of which the tests are short.

USED_TABLES = """SELECT relname, pg_relation_size(oid) FROM pg_class
WHERE relnamespace = 'public'::regnamespace AND relkind = 'r' AND relname <> 'django_migrations'
AND pg_relation_size(oid) > 0"""
SERVERS_OF_A_GROUP = ("cluster", "local_stack")
LONG_TESTS = ("test_image.py", "test_install.py", "test_faults.py", "test_schema.py", "test_stack.py")
started_servers = []
RUNTIMES = ["local", "kubernetes"]
BROWSERS = ("chromium-headless-shell", "chromium", "google-chrome")  # The lightest first.
QUIET_BROWSER = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-gpu",
]
QUIET_BROWSER += ["--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP localhost 127.0.0.1, MAP * ~NOTFOUND"]


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Most tests wait more than they work. Each group starts its servers once, and the rest fill in."""
    for item in items:
        tiers.mark(item)
        needs_cluster, needs_stack = bool(item.get_closest_marker("cluster")), "stack" in item.fixturenames
        group = ("cluster" if needs_cluster else "machine") + ("-stack" if needs_stack else "")
        if "upgraded" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(f"{group}-upgrade"))
        elif needs_cluster or needs_stack:
            item.add_marker(pytest.mark.xdist_group(group))
    if tiers.only_quick_are_wanted(config):
        config.hook.pytest_deselected(items=[item for item in items if not tiers.is_quick(item)])
        items[:] = filter(tiers.is_quick, items)
    items.sort(key=lambda item: item.path.name not in LONG_TESTS)  # Or one process ends them alone.


def pytest_fixture_setup(fixturedef, request):
    if fixturedef.argname in SERVERS_OF_A_GROUP:
        started_servers.append((fixturedef, request))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    """A process whose group is done goes on with other tests. Its idle servers would take their CPU."""
    yield
    if nextitem and "PYTEST_XDIST_WORKER" in os.environ and not nextitem.get_closest_marker("xdist_group"):
        while started_servers:
            fixturedef, request = started_servers.pop()
            fixturedef.finish(request)


@pytest.fixture(scope="session")
def django_db_modify_db_settings():
    """A real PostgreSQL and Redis, started as `kimo up` starts them."""
    # A test that needs these rows makes them, since the one before it has removed them.
    post_migrate.disconnect(dispatch_uid="django.contrib.auth.management.create_permissions")
    post_migrate.disconnect(create_contenttypes)
    home = django_settings.HOME
    home.prepare()
    with Supervisor(PidRegistry(home.folder("pids"))) as supervisor:
        servers.start_redis(supervisor, home)
        servers.start_postgres(supervisor, home)
        with psycopg.connect(home.database_url, autocommit=True) as connection:
            connection.execute("ALTER SYSTEM SET fsync = off")
            connection.execute("SELECT pg_reload_conf()")
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_flush():
    """Django empties the tables with TRUNCATE, which for a few rows takes longer than most tests do."""

    def flush(*_, **__):
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("SET LOCAL session_replication_role = replica")  # No triggers, no foreign keys.
            cursor.execute(USED_TABLES)
            sizes = dict(cursor.fetchall())
            if max(sizes.values(), default=0) > 2**19:
                cursor.execute(f"TRUNCATE {', '.join(sizes)} CASCADE")
            else:
                cursor.execute(";".join(f"DELETE FROM {table}" for table in sizes))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TransactionTestCase, "_fixture_teardown", flush)
        yield


@pytest.fixture
def organization(transactional_db):
    current._fetch_isolation.cache_clear()
    redis.client().flushall()
    redis.client().set(timers.MARKER, 1)
    for folder in ("objects", "spool"):
        shutil.rmtree(django_settings.HOME.path / folder, ignore_errors=True)
    return create_organization("First", actor="test")


@pytest.fixture
def staff(organization):
    """The API in this process. No worker runs, so pods change only when a test reconciles."""
    return Api.in_process(create_key(ApiKey(name="staff", organization=organization, staff=True)))


@pytest.fixture
def api(staff):
    return staff.with_new_key()


@pytest.fixture
def stranger(staff):
    return staff.with_new_key(organization=staff.create("organizations", name="Second")["id"])


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    if kubeconfig := os.environ.get("KIMO_TEST_KUBECONFIG"):
        yield Cluster(folder, kubeconfig)
    else:
        need(not (reason := unavailable()), reason)
        with TestCluster(folder) as started:
            yield started


@pytest.fixture
def stand_in(cluster):
    if not cluster.is_stand_in:
        pytest.skip("It reaches into the test cluster's nodes")
    return cluster


@pytest.fixture(scope="session")
def local_runtime(django_db_modify_db_settings, package_index):
    with closing(LocalRuntime(django_settings.HOME, **package_index.environ)) as runtime:
        yield runtime


@pytest.fixture(scope="session")
def isolation(tmp_path_factory):
    """What the local runtime lacks on this machine."""
    with closing(LocalRuntime(Home(tmp_path_factory.mktemp("trial")))) as trial:
        return trial.workloads.isolation()


@pytest.fixture
def containers(request):
    """Skips a test of the local runtime where that has no containers."""
    if "kubernetes" not in tiers.parameters_of(request.node):
        problem = request.getfixturevalue("isolation").problem
        need(not problem, f"It needs containers, and {problem}")


@pytest.fixture
def many_users(containers, isolation):
    need(not isolation.single_user_hint, isolation.single_user_hint)


@pytest.fixture
def egress(request, containers):
    if "kubernetes" not in tiers.parameters_of(request.node):
        problem = request.getfixturevalue("isolation").egress_problem
        need(not problem, f"It needs a way out of pods, and {problem}")


@pytest.fixture(scope="session")
def kubernetes_runtime(cluster):
    with closing(KubernetesRuntime(cluster.namespace())) as runtime:
        yield runtime


@pytest.fixture(params=RUNTIMES)
def runtime(request, settings, organization):
    """Each runtime in turn, as the one that this process uses."""
    chosen = request.getfixturevalue(f"{request.param}_runtime")
    chosen.configure(settings)
    current.workloads.cache_clear()
    yield chosen
    current.workloads.cache_clear()
    chosen.configure(settings)
    workloads = current.workloads()
    for ref in workloads.list_attachments():
        workloads.undeploy(ref), workloads.release(ref)
    eventually(lambda: not [workloads.delete(pod, force=True) for pod in workloads.list(builders=True)])
    for volume_id in workloads.volumes.list():
        workloads.volumes.delete(volume_id)
    current.workloads.cache_clear()


@pytest.fixture(scope="session")
def workbench(request, tmp_path_factory):
    """All that templates are built, scanned and signed with. It is None if a part is missing, or unwanted."""
    if Workbench.lacking() or not any("workbench" in item.fixturenames for item in request.session.items):
        yield None
    else:
        with Workbench(tmp_path_factory.mktemp("bench")) as bench:
            yield bench


@pytest.fixture(scope="session")
def package_index(tmp_path_factory):
    with PackageIndex(tmp_path_factory.mktemp("index")) as index:
        yield index


@pytest.fixture(scope="session")
def local_stack(tmp_path_factory, workbench, package_index):
    settings = package_index.environ | (workbench.environ if workbench else {})
    with Stack(tmp_path_factory.mktemp("home"), **settings) as stack:
        yield stack


@pytest.fixture(scope="session")
def kubernetes_stack(cluster, tmp_path_factory, workbench):
    namespace = cluster.namespace()
    with closing(FaultProxy(namespace)) as proxy:
        settings = namespace.settings() | {
            "KUBECONFIG": str(proxy.kubeconfig),
            "KIMO_KUBELET_CA": str(cluster.folder / "api.crt") if cluster.is_stand_in else "none",
            "KIMO_FORCE_DELETE_AFTER_S": "8",
            **(workbench.environ if workbench else {}),
        }
        with Stack(tmp_path_factory.mktemp("home"), **settings) as stack:
            stack.namespace, stack.proxy = namespace, proxy
            yield stack
    namespace.delete()


@pytest.fixture(params=RUNTIMES)
def stack(request):
    """`kimo up` on each runtime in turn."""
    running = request.getfixturevalue(f"{request.param}_stack")
    with running.kept_clean():
        yield running


@pytest.fixture(scope="session")
def new_stack():
    """Makes a `kimo up` that a test has to itself."""
    return Stack


@pytest.fixture(scope="session")
def debian_layer():
    return debian.layer()


@pytest.fixture
def page():
    chromium = os.environ.get("KIMO_TEST_CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    need(chromium, "Browser tests need chromium on PATH, or in KIMO_TEST_CHROMIUM")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET_BROWSER)
        yield browser.new_page(viewport={"width": 1440, "height": 900})
        browser.close()


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.setattr("environments.controller.sweep.enqueue_reconcile", controllers.reconcile_or_enqueue)
    return lambda: controllers.reconcile("sweep")


@pytest.fixture
def receiver():
    """Makes servers that take webhooks."""
    with ExitStack() as running:
        yield lambda **options: running.enter_context(Receiver(**options))


@pytest.fixture
def busybox():
    need(shutil.which("busybox"), "The test cluster's busybox image needs a static busybox on PATH")
