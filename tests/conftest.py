import gc
import os
import shutil
from contextlib import ExitStack, closing
from functools import partial

import psycopg
import pytest
from django.conf import settings as django_settings
from django.contrib.contenttypes.management import create_contenttypes
from django.db import connection, transaction
from django.db.models.signals import post_migrate
from django.test import TransactionTestCase
from playwright.sync_api import sync_playwright

from environments.controller.live_pods import live_pods
from environments.kinds.workspaces import timers
from environments.runtime import current
from kimo.core import redis
from kimo.core.child_processes import PidRegistry
from kimo.core.scheduling import controllers, scheduler
from kimo.stack import servers
from kimo.stack.home import Home
from kimo.stack.supervisor import Supervisor
from projects.lifecycle import create_key, create_organization
from projects.models import ApiKey
from tests.cluster import real_node
from tests.cluster.cluster import Cluster, TestCluster, unavailable
from tests.cluster.proxy import FaultProxy
from tests.support import cluster_tests, debian, tiers
from tests.support.api import Api
from tests.support.build_services import BuildServices
from tests.support.needs import need
from tests.support.package_index import PackageIndex
from tests.support.receiver import Receiver
from tests.support.runtimes import KubernetesRuntime, LocalRuntime
from tests.support.stack import Stack
from tests.support.waiting import eventually

gc.set_threshold(50_000)  # Collecting garbage less often saves CPU, which limits the suite.

NONEMPTY_TABLES_SQL = """SELECT relname, pg_relation_size(oid) FROM pg_class
WHERE relnamespace = 'public'::regnamespace AND relkind = 'r' AND relname <> 'django_migrations'
AND pg_relation_size(oid) > 0"""
GROUP_SERVER_FIXTURES = ("cluster", "local_stack")
LONG_TESTS = ("test_image.py", "test_install.py", "test_faults.py", "test_schema.py", "test_stack.py")
INTERPRETER_PACKAGES = ("ipykernel", "pandas", "e2b-charts", "deno")
started_servers = []
IS_ON_REAL_NODE = real_node.VARIABLE in os.environ
RUNTIMES = ["kubernetes"] if IS_ON_REAL_NODE else ["local", "kubernetes"]
collect_ignore = [] if IS_ON_REAL_NODE else ["real_node"]
BROWSERS = ("chromium-headless-shell", "chromium", "google-chrome")  # The lightest browser comes first.
OFFLINE_BROWSER_ARGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-gpu",
]
OFFLINE_BROWSER_ARGS += [
    "--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP localhost 127.0.0.1, MAP * ~NOTFOUND"
]


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark, select and order the tests.

    Tests that share a cluster or a stack form one xdist group, so that their servers start only once.
    """
    for item in items:
        tiers.mark(item)
        needs_cluster, needs_stack = bool(item.get_closest_marker("cluster")), "stack" in item.fixturenames
        group = ("cluster" if needs_cluster else "machine") + ("-stack" if needs_stack else "")
        if "upgraded" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(f"{group}-upgrade"))
        elif needs_cluster or needs_stack:
            item.add_marker(pytest.mark.xdist_group(group))
    if tiers.selects_only_quick_tests(config):
        config.hook.pytest_deselected(items=[item for item in items if not tiers.is_quick(item)])
        items[:] = filter(tiers.is_quick, items)
    # Long tests start first, so that no worker is left to finish one while the others are idle.
    items.sort(key=lambda item: item.path.name not in LONG_TESTS)


def pytest_fixture_setup(fixturedef, request):
    if fixturedef.argname in GROUP_SERVER_FIXTURES:
        started_servers.append((fixturedef, request))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    """Stop a group's servers when its worker moves on to other tests, since idle servers use CPU."""
    yield
    if nextitem and "PYTEST_XDIST_WORKER" in os.environ and not nextitem.get_closest_marker("xdist_group"):
        while started_servers:
            fixturedef, request = started_servers.pop()
            fixturedef.finish(request)


@pytest.fixture(scope="session")
def django_db_modify_db_settings():
    """Start a real PostgreSQL and Redis, as `kimo up` does."""
    # Each test empties the tables, so a test that needs permissions or content types creates them itself.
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
def trusted_routes():
    """Keep this process from watching pods, since the watch would outlive each test's runtime."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(live_pods, "start", lambda: None)
        patch.setattr(live_pods, "is_known", lambda address: True)
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_flush():
    """Empty small tables with DELETE, since Django's TRUNCATE takes longer than most tests do."""

    def flush(*_, **__):
        with transaction.atomic(), connection.cursor() as cursor:
            # This turns off triggers and foreign key checks.
            cursor.execute("SET LOCAL session_replication_role = replica")
            cursor.execute(NONEMPTY_TABLES_SQL)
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
    cluster_tests.forget()
    redis.client().flushall()
    redis.client().set(timers.MARKER, 1)
    for folder in ("objects", "spool"):
        shutil.rmtree(django_settings.HOME.path / folder, ignore_errors=True)
    return create_organization("First", actor="test")


@pytest.fixture
def staff(organization):
    """Return a staff client of the API in this process.

    No worker runs, so pods change only when a test reconciles.
    """
    return Api.in_process(create_key(ApiKey(name="staff", organization=organization, staff=True)))


@pytest.fixture
def api(staff):
    return staff.with_new_key()


@pytest.fixture
def other_org_api(staff):
    """Return an API client of a second organization."""
    return staff.with_new_key(organization=staff.create("organizations", name="Second")["id"])


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    if machine := os.environ.get(real_node.VARIABLE):
        yield real_node.RealNode(folder, machine)
    elif kubeconfig := os.environ.get("KIMO_TEST_KUBECONFIG"):
        yield Cluster(folder, kubeconfig)
    else:
        need(not (reason := unavailable()), reason)
        with TestCluster(folder) as started:
            yield started


@pytest.fixture
def stand_in(cluster):
    """Return the test cluster, or skip the test on a real cluster, whose nodes it cannot control."""
    if not cluster.is_stand_in:
        pytest.skip("This test controls the test cluster's nodes")
    return cluster


@pytest.fixture(scope="session")
def local_runtime(django_db_modify_db_settings, package_index):
    with closing(LocalRuntime(django_settings.HOME, **package_index.environ)) as runtime:
        yield runtime


@pytest.fixture(scope="session")
def isolation(tmp_path_factory):
    """Return the local runtime's report of which kinds of isolation this machine supports."""
    with closing(LocalRuntime(Home(tmp_path_factory.mktemp("trial")))) as runtime:
        return runtime.workloads.isolation()


@pytest.fixture
def containers(request):
    """Skip a test of the local runtime if this machine cannot run containers."""
    if "kubernetes" not in tiers.parameters_of(request.node):
        problem = request.getfixturevalue("isolation").problem
        need(not problem, f"This test needs containers, and {problem}")


@pytest.fixture
def many_users(containers, isolation):
    """Skip the test if a local container can have only one user."""
    need(not isolation.single_user_hint, isolation.single_user_hint)


@pytest.fixture
def egress(request, containers):
    """Skip a test of the local runtime if its pods have no network access."""
    if "kubernetes" not in tiers.parameters_of(request.node):
        problem = request.getfixturevalue("isolation").egress_problem
        need(not problem, f"This test needs network access from pods, and {problem}")


@pytest.fixture(scope="session")
def kubernetes_runtime(cluster):
    with closing(KubernetesRuntime(cluster.namespace())) as runtime:
        yield runtime


@pytest.fixture(params=RUNTIMES)
def runtime(request, settings, organization):
    """Configure this process for each runtime, which has no pods or volumes before the test or after it."""
    chosen = request.getfixturevalue(f"{request.param}_runtime")
    # A test without this fixture that reconciles leaves its pods on the local node, if that is running.
    empty_runtime(chosen, settings)
    if chosen.name == "kubernetes":
        cluster_tests.assume()
    yield chosen
    empty_runtime(chosen, settings)


def empty_runtime(chosen, settings):
    """Configure this process for the runtime, and delete all of its pods and volumes."""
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
def build_services(request, tmp_path_factory):
    """Yield the services that build, scan and sign templates.

    Yields None if a program is missing, or if no selected test uses them.
    """
    if BuildServices.missing_programs() or not any(
        "build_services" in item.fixturenames for item in request.session.items
    ):
        yield None
    else:
        with BuildServices(tmp_path_factory.mktemp("bench")) as services:
            yield services


@pytest.fixture(scope="session")
def package_index(tmp_path_factory):
    with PackageIndex(tmp_path_factory.mktemp("index")) as index:
        yield index


@pytest.fixture(scope="session")
def interpreter_packages(package_index):
    """Let the local stack install the packages of the template `code-interpreter-v1`."""
    package_index.add(*INTERPRETER_PACKAGES)


@pytest.fixture(scope="session")
def local_stack(tmp_path_factory, build_services, package_index):
    settings = package_index.environ | (build_services.environ if build_services else {})
    settings |= {"KIMO_INTERPRETER_PACKAGES": " ".join(INTERPRETER_PACKAGES)}
    with Stack(tmp_path_factory.mktemp("home"), **settings) as stack:
        yield stack


@pytest.fixture(scope="session")
def kubernetes_stack(cluster, tmp_path_factory, build_services):
    namespace = cluster.namespace()
    with closing(FaultProxy(namespace)) as proxy:
        settings = namespace.settings() | {
            "KUBECONFIG": str(proxy.kubeconfig),
            "KIMO_FORCE_DELETE_AFTER_S": "8",
            "KIMO_INTERPRETER_PACKAGES": "none",  # Its pods have the packages of these tests.
            **(build_services.environ if build_services else {}),
        }
        with Stack(tmp_path_factory.mktemp("home"), **settings) as stack:
            stack.namespace, stack.proxy = namespace, proxy
            cluster_tests.wait_for_results(stack)
            yield stack
    namespace.delete()


@pytest.fixture(params=RUNTIMES)
def stack(request):
    """Yield a running `kimo up` on each runtime, and clean up after the test."""
    running = request.getfixturevalue(f"{request.param}_stack")
    with running.cleaning_up():
        yield running


@pytest.fixture(scope="session")
def new_stack():
    """Return the Stack class, for a test that needs a `kimo up` of its own."""
    return Stack


@pytest.fixture(scope="session")
def debian_layer():
    return debian.layer()


@pytest.fixture
def page():
    chromium = os.environ.get("KIMO_TEST_CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    need(chromium, "Browser tests need chromium on PATH, or in KIMO_TEST_CHROMIUM")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_BROWSER_ARGS)
        yield browser.new_page(viewport={"width": 1440, "height": 900})
        browser.close()


@pytest.fixture
def sweep(monkeypatch):
    """Return a function that runs the sweep and its reconciles in this process."""
    monkeypatch.setattr("environments.controller.sweep.enqueue_reconcile", controllers.reconcile_or_enqueue)
    monkeypatch.setattr(
        scheduler, "enqueue_reconcile", partial(controllers.reconcile_or_enqueue, actor="worker")
    )
    return lambda: controllers.reconcile("sweep")


@pytest.fixture
def receiver():
    """Yield a function that starts a webhook receiver."""
    with ExitStack() as running:
        yield lambda **options: running.enter_context(Receiver(**options))


@pytest.fixture
def busybox():
    need(shutil.which("busybox"), "The test cluster's busybox image needs a static busybox on PATH")
