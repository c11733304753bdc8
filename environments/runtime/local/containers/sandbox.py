"""One pod under the container engine: its images, its network, and each run of its containers."""

import asyncio
import os
import secrets
import shutil
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from uuid import uuid4

from environments.runtime.egress import Egress
from environments.runtime.egress_filter.refusals import Refusal
from environments.runtime.local.containers import accounts, mounts, oci, rootfs, routing, syscalls
from environments.runtime.local.containers.accounts import Account
from environments.runtime.local.containers.crun import CrunContainer
from environments.runtime.local.containers.ids import SUBORDINATE_IDS_HINT
from environments.runtime.local.containers.images import ProgressCallback, UnpackedImage
from environments.runtime.local.containers.network import PodNetwork
from environments.runtime.local.containers.resources import SharedResources
from environments.runtime.local.containers.way_out import WayOut
from environments.runtime.local.disks import remove_tree
from environments.runtime.local.engine import Bind, CannotStart, Streams, build_env, home_folder
from environments.runtime.spec import BUILTIN_IMAGE, DEFAULT_PATH, WORKSPACE_VARIABLE, PodSpec, ProgramSpec

CERTIFICATES = "/etc/ssl/kimo-ca-bundle.crt"
CERTIFICATE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO"),
)


class ContainerSandbox(AsyncExitStack):
    """What one pod's containers share. Exiting the stack releases all of it but the pod's folder."""

    guest_address = "0.0.0.0"
    shares_ip = shares_pids = False

    def __init__(self, shared: SharedResources, spec: PodSpec, folder: Path, store: Path) -> None:
        super().__init__()
        self._shared, self._spec, self._folder, self._store = shared, spec, folder, store
        self._staging, self._hostname = mounts.STAGING / folder.name, spec.ref.name[:63]
        self._images: dict[str, UnpackedImage] = {}
        self._way_out, self._boot_id = WayOut(shared, spec), uuid4()
        self.on_refusals: Callable[[list[Refusal]], None] = lambda refusals: None
        self.ip, self.ports, self.inner_ports = "", dict[str, int](), spec.port_numbers
        self.warning = self.failure_hint = ""

    async def pull(self, report: ProgressCallback) -> None:
        """Get each of the pod's images, and keep them in the cache until the sandbox is closed."""
        spec = self._spec
        names = {each.image for each in (spec.main, *spec.services, spec.init_container) if each}
        for name in names | ({BUILTIN_IMAGE} if spec.allows_debugging else set()):
            if name not in self._images:
                image = await self.enter_async_context(self._shared.use_image(name, spec, report))
                self._images[name] = image

    async def open(self, binds: list[Bind], public_host: str, machine_ports: dict[str, int]) -> None:
        """Give the pod's user the writable `binds`, create its namespaces, and publish its ports.

        Every port is relayed from a loopback address, and `machine_ports` also from `public_host`.
        Call `pull` first. Raises OSError.
        """
        spec, shared = self._spec, self._shared
        self._account = accounts.resolve_account(self._images[spec.image], self._main_user(binds))
        if not shared.ids.has_many_users and spec.image != BUILTIN_IMAGE:
            self.failure_hint = SUBORDINATE_IDS_HINT
        self._staging.mkdir(0o711)
        self.callback(shutil.rmtree, self._staging, ignore_errors=True)
        await asyncio.to_thread(self._set_ownership, binds)

        self._network = await self.enter_async_context(PodNetwork(self._staging, shared.programs.pasta))
        self.ip, numbers = shared.next_address(), {port.name: port.number for port in spec.ports}
        published = self._network.publish_privately(numbers.values(), self.ip)
        self.ports = dict(zip(numbers, published, strict=True))
        for name, number in machine_ports.items():
            self._network.publish(numbers[name], public_host, number)
        self.push_async_callback(self._way_out.close)
        await self._way_out.start_network(
            self._network, self._hostname, self._account, self._staging / "filter", self.on_refusals
        )
        limit_mib = max([spec.limits.disk_mib, *(mount.size_mib for mount in spec.mounts)])
        self.enter_context(shared.fallocate_limiter.allow_pod(self._network.helper.pid, limit_mib * 2**20))

    async def set_egress(self, allowed: Egress) -> None:
        await self._way_out.change(allowed)

    async def wait_for_network_loss(self) -> None:
        """Wait until the pod's network helper exits, which cuts the pod off for good."""
        await self._network.helper.wait()

    async def connect(self, port: int) -> Streams:
        return await self._network.connect(port)

    @asynccontextmanager
    async def run(self, program: ProgramSpec, binds: list[Bind], output: int) -> AsyncIterator[CrunContainer]:
        """Start and yield a container for `program` that writes to `output`. It is removed afterwards."""
        shared, image, name = self._shared, self._images[program.image], secrets.token_hex(8)
        bundle, state, scratch = mounts.STAGING / name, shared.crun_state / name, self._folder / name
        async with AsyncExitStack() as cleanup:
            cleanup.push_async_callback(asyncio.to_thread, _remove_run_files, bundle, state, scratch)
            container_spec = await asyncio.to_thread(self._prepare, program, binds, bundle, scratch)
            stop_signal = _signal_number(None if program.command else image.config.stop_signal)
            container = CrunContainer(shared.programs.crun, bundle, shared.crun_state, stop_signal)
            cleanup.push_async_callback(container.close)
            if problem := await self._way_out.find_problem():
                self.warning = f"It has no way out to the network, because {problem}"
            await container.start(container_spec, output)
            yield container

    def _main_user(self, binds: list[Bind]) -> int | None:
        """Return the pod's user id. A helper pod runs as its workspace's owner, who then owns its writes."""
        if not (self._spec.is_helper and binds and binds[0].variable == WORKSPACE_VARIABLE):
            return self._spec.user
        return self._shared.ids.to_container(binds[0].source.stat().st_uid)

    def _set_ownership(self, binds: list[Bind]) -> None:
        """Make the main user the owner of the workspace and the volume.

        If that user is root, only new folders change owner: root can write anywhere, and may have given a
        folder to another user. A folder that a service with another user shares is made writable for all.
        """
        spec, ids = self._spec, self._shared.ids
        is_first_start = bool(spec.image_volumes) and not (self._store / spec.image_volumes).exists()
        users = {self._account_of(program).uid for program in (spec.main, *spec.services)}
        for bind in (each for each in binds if not (each.read_only or spec.is_helper)):
            is_scratch = bind.source.is_relative_to(self._folder) or (spec.store_path and bind == binds[0])
            if self._account.uid or is_first_start or is_scratch:
                rootfs.transfer_ownership(bind.source, self._account, ids)
            if users - {0, self._account.uid}:
                bind.source.chmod(0o777)
        if is_first_start:
            (self._store / spec.image_volumes).mkdir()
            os.chown(self._store / spec.image_volumes, ids.owner, ids.owner)

    def _account_of(self, program: ProgramSpec) -> Account:
        """Return the account that a program runs as. Only a service can differ from the main command."""
        has_own_user = program in self._spec.services and self._shared.ids.has_many_users
        return (
            accounts.resolve_account(self._images[program.image], program.user)
            if has_own_user
            else self._account
        )

    def _prepare(
        self, program: ProgramSpec, binds: list[Bind], bundle: Path, scratch: Path
    ) -> oci.ContainerSpec:
        """Mount all that one run of a container needs under `bundle`, and return its description."""
        spec, ids, image = self._spec, self._shared.ids, self._images[program.image]
        is_builtin, account = program.image == BUILTIN_IMAGE, self._account_of(program)
        if not (command := program.command or image.command):
            raise CannotStart("no command specified, by either the template or its image")
        env = self._build_env(program, image, binds)
        home = home_folder(binds)
        folder = self._working_dir(program, image, home)

        mounts.tmpfs(bundle, "mode=711")
        root = rootfs.RootFilesystem(bundle / "root", image, ids)
        root.mount(scratch, owner=account.uid if is_builtin else 0)
        root.add_account(account, env["HOME"])
        root.make_folder(folder)
        self._write_network_files(root)
        if spec.allows_exec:
            root.default_pip_to_user(env["PATH"])
        store, disk = self._store / spec.image_volumes, self._shared.disk
        limit_mib = spec.limits.disk_mib
        volumes = root.persist_volumes(store, program.name, limit_mib, disk) if spec.image_volumes else ()
        for bind in binds:  # crun would give up at a link that leads nowhere.
            root.make_folder(bind.folder.rpartition("/")[0])
        given = {bind.folder for bind in binds}
        volume_binds = [volume for volume in volumes if volume.folder not in given]
        all_binds = [self._shared.init.bind, *image.binds, *volume_binds, *binds]
        staged = [bind._replace(source=bundle / str(index)) for index, bind in enumerate(all_binds)]
        for bind, stage in zip(all_binds, staged, strict=True):
            mounts.bind(bind.source, stage.source, read_only=bind.read_only)
        # A little over the limit, so that filling it counts as running out of memory.
        mounts.tmpfs(bundle / "shm", f"mode=1777,size={spec.limits.memory_mib + 16}m,nr_inodes=16k")
        staged.append(Bind("", bundle / "shm", "/dev/shm", read_only=False))
        # A program that finds its old files tells by this id that its old processes are gone.
        (bundle / "boot_id").write_text(f"{self._boot_id}\n")
        (bundle / "boot_id").chmod(0o444)
        staged.append(Bind("", bundle / "boot_id", "/proc/sys/kernel/random/boot_id", read_only=True))
        return oci.ContainerSpec(
            spec=spec,
            command=self._shared.init.wrap(command),
            env=env,
            working_dir="/" + folder.lstrip("/"),
            account=account,
            root=str(root.path),
            binds=staged,
            proc_dir=f"/proc/{self._network.helper.pid}",
            has_many_users=ids.has_many_users,
            may_allocate=self._shared.fallocate_limiter.is_listening,
        )

    def _working_dir(self, program: ProgramSpec, image: UnpackedImage, home: str) -> str:
        """Return where a command starts. An image's WORKDIR yields only to a template's command or files."""
        own, spec = image.config.working_dir, self._spec
        if own and not (program.command or spec.has_template_files):
            return own
        return home if spec.starts_at_home(program) else own or "/"

    def _build_env(self, program: ProgramSpec, image: UnpackedImage, binds: list[Bind]) -> dict[str, str]:
        """Return a program's environment: Kimo's defaults, then the image's variables, then the spec's."""
        defaults = {"HOSTNAME": self._hostname, "PATH": DEFAULT_PATH}
        indexes = self._way_out.indexes
        defaults |= dict.fromkeys(CERTIFICATE_VARIABLES if indexes.certificates else (), CERTIFICATES)
        defaults |= indexes.variables | image.env
        if binds and "NVM_DIR" not in defaults:  # nvm fails if npm's prefix is set.
            installed = f"{home_folder(binds)}/.local"
            defaults.setdefault("NPM_CONFIG_PREFIX", installed)
            # Never ahead of an image's own programs, which may run as root while others write there.
            order = (f"{installed}/bin", defaults["PATH"])
            defaults["PATH"] = ":".join(order if self._spec.allows_exec and image.binds else reversed(order))
        return defaults | build_env(self._spec, program, binds, "0.0.0.0", self.inner_ports)

    def _write_network_files(self, root: rootfs.RootFilesystem) -> None:
        root.write("/etc/hostname", f"{self._hostname}\n")
        root.write("/etc/hosts", routing.hosts_file(self._hostname, self._way_out.endpoints))
        root.write("/etc/resolv.conf", f"nameserver {routing.NAME_SERVER}\n")
        if certificates := self._way_out.indexes.certificates:
            root.write(CERTIFICATES, certificates)
            root.write("/etc/apt/apt.conf.d/99kimo", f'Acquire::https::CaInfo "{CERTIFICATES}";\n')


def _signal_number(name: str | None) -> int:
    """Return an image's STOPSIGNAL as a number, or SIGTERM if it names none that exists."""
    name = (name or "").upper().removeprefix("SIG")
    return next((each for each in signal.Signals if name in (each.name[3:], str(each.value))), signal.SIGTERM)


def _remove_run_files(bundle: Path, state: Path, scratch: Path) -> None:
    """Unmount and remove a finished container's bundle, its crun state and its writable layer."""
    if bundle.exists():
        syscalls.unmount(bundle)
        bundle.rmdir()
    shutil.rmtree(state, ignore_errors=True)
    remove_tree(scratch)
