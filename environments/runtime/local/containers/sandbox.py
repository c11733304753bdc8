"""One pod under the container engine: its images, its network, and each run of its containers."""

import asyncio
import secrets
import shutil
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from environments.runtime.local.containers import accounts, mounts, oci, rootfs, routing, syscalls
from environments.runtime.local.containers.accounts import Account
from environments.runtime.local.containers.crun import CrunContainer
from environments.runtime.local.containers.ids import GET_SUBORDINATE_IDS
from environments.runtime.local.containers.images import Image, Report
from environments.runtime.local.containers.indexes import Indexes
from environments.runtime.local.containers.network import PodNetwork
from environments.runtime.local.disks import discard
from environments.runtime.local.engine import Bind, CannotStart, Streams, home_folder, variables
from environments.runtime.spec import BUILTIN_IMAGE, USUAL_PATH, WORKSPACE_VARIABLE, PodSpec, Service

if TYPE_CHECKING:
    from environments.runtime.local.containers.engine import ContainerEngine

CERTIFICATES = "/etc/ssl/kimo-ca-bundle.crt"
CERTIFICATE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO"),
)


class ContainerSandbox(AsyncExitStack):
    """Leaving it releases all that the pod had, but for its folder."""

    guest_address = "0.0.0.0"
    shares_ip = shares_pids = False

    def __init__(self, engine: "ContainerEngine", spec: PodSpec, folder: Path, store: Path) -> None:
        super().__init__()
        self._engine, self._spec, self._folder, self._store = engine, spec, folder, store
        self._staging, self._hostname = mounts.STAGING / folder.name, spec.ref.name[:63]
        self._images: dict[str, Image] = {}
        self._indexes, self._endpoints = Indexes(), list[routing.Endpoint]()
        self.ip, self.ports, self.inner_ports = "", dict[str, int](), spec.port_numbers
        self.warning = self.failure_hint = ""

    async def pull(self, report: Report) -> None:
        spec = self._spec
        for name in {each.image for each in (spec.main, *spec.services, spec.prelude) if each}:
            if name not in self._images:
                self._images[name] = await self.enter_async_context(self._engine.image(name, spec, report))

    async def open(self, binds: list[Bind], public_host: str, machine_ports: dict[str, int]) -> None:
        spec, engine = self._spec, self._engine
        self._account = accounts.find(self._images[spec.image], self._main_user(binds))
        if not engine.ids.has_many_users and spec.image != BUILTIN_IMAGE:
            self.failure_hint = GET_SUBORDINATE_IDS
        self._staging.mkdir(0o711)
        self.callback(shutil.rmtree, self._staging, ignore_errors=True)
        await asyncio.to_thread(self._hand_over, binds)

        self._network = await self.enter_async_context(PodNetwork(self._staging, engine.programs.pasta))
        self.ip, numbers = engine.next_address(), {port.name: port.number for port in spec.ports}
        self.ports = dict(
            zip(numbers, self._network.publish_privately(numbers.values(), self.ip), strict=True)
        )
        for name, number in machine_ports.items():
            self._network.publish(numbers[name], public_host, number)
        if spec.egress is True:
            self._indexes, self._endpoints = await engine.endpoints_for(spec)
        rules = routing.rules(spec, self._endpoints) if spec.egress else []
        await self._network.start(self._hostname, engine.ids, self._account, rules)
        limit_mib = max([spec.limits.disk_mib, *(mount.size_mib for mount in spec.mounts)])
        self.enter_context(engine.allocations.granted_to(self._network.helper.pid, limit_mib * 2**20))
        # It goes on while the first container is set up.
        self._way_out = asyncio.create_task(self._network.open_way_out())
        self.push_async_callback(asyncio.wait, [self._way_out])

    async def lost(self) -> None:
        await self._network.helper.wait()

    async def connect(self, port: int) -> Streams:
        return await self._network.connect(port)

    @asynccontextmanager
    async def run(self, program: Service, binds: list[Bind], output: int) -> AsyncIterator[CrunContainer]:
        engine, image, name = self._engine, self._images[program.image], secrets.token_hex(8)
        bundle, scratch = mounts.STAGING / name, self._folder / name
        async with AsyncExitStack() as cleanup:
            cleanup.push_async_callback(asyncio.to_thread, _remove, bundle, engine.crun_state / name, scratch)
            described = await asyncio.to_thread(self._prepare, program, binds, bundle, scratch)
            stop_signal = _signal_number(None if program.command else image.config.stop_signal)
            container = CrunContainer(engine.programs.crun, bundle, engine.crun_state, stop_signal)
            cleanup.push_async_callback(container.close)
            if problem := await asyncio.shield(self._way_out):
                self.warning = f"It has no way out to the network, because {problem}"
            await container.start(described, output)
            yield container

    def _main_user(self, binds: list[Bind]) -> int | None:
        """Return the pod's user. A helper acts as a workspace's owner, so that what it writes is theirs."""
        if not (self._spec.is_helper and binds and binds[0].variable == WORKSPACE_VARIABLE):
            return self._spec.user
        return self._engine.ids.inside(binds[0].source.stat().st_uid)

    def _hand_over(self, binds: list[Bind]) -> None:
        """Make the main user the owner of the workspace and the volume.

        Root takes only what is new. It can write anywhere, and may have given a folder to another user.
        """
        spec, ids = self._spec, self._engine.ids
        is_first_start = bool(spec.image_volumes) and not (self._store / spec.image_volumes).exists()
        users = {self._account_of(program).uid for program in (spec.main, *spec.services)}
        for bind in (each for each in binds if not (each.read_only or spec.is_helper)):
            is_own = bind.source.is_relative_to(self._folder) or (spec.stored_at and bind == binds[0])
            if self._account.uid or is_first_start or is_own:
                rootfs.hand_over(bind.source, self._account, ids)
            if users - {0, self._account.uid}:
                bind.source.chmod(0o777)
        if is_first_start:
            (self._store / spec.image_volumes).mkdir()
            self._engine.hand_over(self._store / spec.image_volumes)

    def _account_of(self, program: Service) -> Account:
        """Return the user of a command. The prelude has the main one's, for which it fills the workspace."""
        has_own = program in self._spec.services and self._engine.ids.has_many_users
        return accounts.find(self._images[program.image], program.user) if has_own else self._account

    def _prepare(self, program: Service, binds: list[Bind], bundle: Path, scratch: Path) -> oci.Container:
        """Mount all that one run of a container needs under `bundle`, and return its description."""
        spec, ids, image = self._spec, self._engine.ids, self._images[program.image]
        is_builtin, account = program.image == BUILTIN_IMAGE, self._account_of(program)
        if not (command := program.command or image.command):
            raise CannotStart("no command specified, by either the template or its image")
        env = self._variables(program, image, binds)
        home = home_folder(binds)
        folder = self._working_folder(program, image, home)

        mounts.tmpfs(bundle, "mode=711")
        root = rootfs.Root(bundle / "root", image, ids)
        root.mount(scratch, owner=account.uid if is_builtin else 0)
        root.add_account(account, env["HOME"])
        root.make_folder(folder)
        self._write_network_files(root)
        if spec.allows_exec:
            root.send_pip_installs_home(env["PATH"])
        store, disk = self._store / spec.image_volumes, self._engine.disk
        volumes = (
            root.keep_volumes(store, program.name, spec.limits.disk_mib, disk) if spec.image_volumes else ()
        )
        for bind in binds:  # crun would give up at a link that leads nowhere.
            root.make_folder(bind.folder.rpartition("/")[0])
        given = {bind.folder for bind in binds}
        wanted = [
            self._engine.init.bind,
            *image.binds,
            *(each for each in volumes if each.folder not in given),
            *binds,
        ]
        staged = [bind._replace(source=bundle / str(index)) for index, bind in enumerate(wanted)]
        for bind, stage in zip(wanted, staged, strict=True):
            mounts.bind(bind.source, stage.source, read_only=bind.read_only)
        # A little over the limit, so that filling it counts as running out of memory.
        mounts.tmpfs(bundle / "shm", f"mode=1777,size={spec.limits.memory_mib + 16}m,nr_inodes=16k")
        staged.append(Bind("", bundle / "shm", "/dev/shm", read_only=False))
        return oci.Container(
            spec=spec,
            command=self._engine.init.wrap(command),
            env=env,
            folder="/" + folder.lstrip("/"),
            account=account,
            root=str(root.path),
            binds=staged,
            namespaces=f"/proc/{self._network.helper.pid}",
            has_many_users=ids.has_many_users,
            may_allocate=self._engine.allocations.is_listening,
        )

    def _working_folder(self, program: Service, image: Image, home: str) -> str:
        """Return where a command starts. An image's WORKDIR yields only to a template's command or files."""
        own, spec = image.config.working_dir, self._spec
        if own and not (program.command or spec.has_template_files):
            return own
        return home if spec.starts_at_home(program) else own or "/"

    def _variables(self, program: Service, image: Image, binds: list[Bind]) -> dict[str, str]:
        defaults = {"HOSTNAME": self._hostname, "PATH": USUAL_PATH}
        defaults |= dict.fromkeys(CERTIFICATE_VARIABLES if self._indexes.certificates else (), CERTIFICATES)
        defaults |= self._indexes.variables | image.env
        if binds and "NVM_DIR" not in defaults:  # nvm refuses to work with a prefix of anyone else's.
            installed = f"{home_folder(binds)}/.local"
            defaults.setdefault("NPM_CONFIG_PREFIX", installed)
            # Never ahead of an image's own programs, which may run as root while others write there.
            order = (f"{installed}/bin", defaults["PATH"])
            defaults["PATH"] = ":".join(order if self._spec.allows_exec and image.binds else reversed(order))
        return defaults | variables(self._spec, program, binds, "0.0.0.0", self.inner_ports)

    def _write_network_files(self, root: rootfs.Root) -> None:
        root.write("/etc/hostname", f"{self._hostname}\n")
        root.write("/etc/hosts", routing.hosts_file(self._hostname, self._endpoints))
        root.write("/etc/resolv.conf", f"nameserver {routing.NAME_SERVER}\n")
        if self._indexes.certificates:
            root.write(CERTIFICATES, self._indexes.certificates)
            root.write("/etc/apt/apt.conf.d/99kimo", f'Acquire::https::CaInfo "{CERTIFICATES}";\n')


def _signal_number(name: str | None) -> int:
    """Return an image's STOPSIGNAL as a number, or SIGTERM if it names none that exists."""
    name = (name or "").upper().removeprefix("SIG")
    return next((each for each in signal.Signals if name in (each.name[3:], str(each.value))), signal.SIGTERM)


def _remove(bundle: Path, state: Path, scratch: Path) -> None:
    if bundle.exists():
        syscalls.unmount(bundle)
        bundle.rmdir()
    shutil.rmtree(state, ignore_errors=True)
    discard(scratch)
