"""One container: its configuration, its runs, its back-off and its readiness."""

import asyncio
import base64
import itertools
import json
import os
import re
import secrets
import shutil
import signal
import time
from contextlib import closing, suppress
from datetime import UTC, datetime

from kubernetes.utils import parse_quantity

from environments.runtime.local.process_trees import send_signal
from tests.cluster.node import images, pretend_root, real_users
from tests.cluster.node.cgroup import MemoryCgroup
from tests.cluster.node.images import CannotStart
from tests.cluster.node.log import Log
from tests.cluster.node.network import dns_options
from tests.cluster.node.sandbox import reader_of

MIN_BACKOFF_S, MAX_BACKOFF_S = 10, 300


def format_time(unix_time):
    return datetime.fromtimestamp(unix_time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def now():
    return format_time(time.time())


def expand(text, env):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", text)


def _with_open_parents(words):
    """Return bwrap's options with a `--dir` before each bind, whose missing parents it would make private."""
    result = []
    for index, word in enumerate(words):
        if word in ("--bind", "--ro-bind", "--ro-bind-try"):
            result += ["--dir", words[index + 2].rpartition("/")[0] or "/"]
        result.append(word)
    return result


class Container:
    def __init__(self, pod, name, group):
        self.pod, self.name, self.group, self.process = pod, name, group, None
        self.log, self.previous_log, self.created_at = Log(), None, None
        self.scratch = pod.folder / f"tmp-{name}"
        self.termination_log = pod.folder / f"termination-log-{name}"
        self.cgroup = MemoryCgroup(pod.folder / f"cgroup-{name}", kills_group=pod.node.oom_kills != "process")
        self.resources, self.probe_now = self.spec.get("resources", {}), asyncio.Event()
        self.status = {
            "name": name,
            "image": self.spec["image"],
            "imageID": "",
            "ready": False,
            "restartCount": 0,
        }
        reason = "PodInitializing" if "initContainers" in pod.spec else "ContainerCreating"
        self.status["state"] = {"waiting": {"reason": reason}}

    @property
    def spec(self):
        return next(each for each in self.pod.spec[self.group] if each["name"] == self.name)

    def report(self, **changes):
        if self.status != self.status | changes:
            self.status |= changes
            self.pod.changed.set()

    async def run(self):
        """Configure the container, and run and restart it as the pod's restart policy says."""
        if not await self._configure():
            return
        policy, backoff_s = self.pod.spec["restartPolicy"], 0
        if self.group == "initContainers" and policy == "Always":
            policy = "OnFailure"
        elif self.group == "ephemeralContainers":
            policy = "Never"
        for restarts in itertools.count():
            ending = await self._run_once(restarts)
            self.report(state={"terminated": ending}, ready=False)
            if (
                policy == "Never"
                or self.pod.failure
                or (policy == "OnFailure" and not ending["exitCode"])
                or await self.pod.wait_for_deletion(0.3)
            ):
                return
            if backoff_s:
                message = f"back-off {backoff_s}s restarting failed container={self.name}"
                waiting = {"reason": "CrashLoopBackOff", "message": message}
                self.report(state={"waiting": waiting}, lastState={"terminated": ending})
                if await self.pod.wait_for_deletion(backoff_s):
                    return
            self.status["lastState"] = {"terminated": ending}
            backoff_s = min(backoff_s * 2 or MIN_BACKOFF_S, MAX_BACKOFF_S)

    def limit(self, resource):
        return parse_quantity(self.spec.get("resources", {}).get("limits", {}).get(resource, 0))

    def kill(self):
        if self.process:
            send_signal(signal.SIGKILL, self.pod.sandbox.members(self.scratch))
            self.process.kill()

    async def execute(self, command, *streams, is_container=False):
        # Under a kubelet, root can use other users. If it is alone here, a seccomp filter fakes the rest.
        has_one_user, shared_id = "--unshare-user" in self.launcher, real_users.shared_id(self.pod.spec)
        prefix = pretend_root.COMMAND if has_one_user and "CAP_CHOWN" in self.launcher else []
        if has_one_user and shared_id:
            prefix = ["setpriv", f"--reuid={shared_id}", f"--regid={shared_id}", "--clear-groups", *prefix]
        argv = [*prefix, *self.launcher, "--", *command]
        return await self.pod.sandbox.spawn(argv, *streams, is_container=is_container)

    async def _configure(self):
        """Pull the image and build the command, retrying on errors. Returns False if the pod is deleted."""
        while True:
            try:
                name, policy = self.spec["image"], self.spec["imagePullPolicy"]
                image = await images.pull(name, policy, await self._logins(), self.pod.node.folder)
                self.env = image.env | await self._variables()
                self.launcher = await self._launcher(image)
            except CannotStart as problem:
                self.report(state={"waiting": {"reason": problem.reason, "message": problem.message}})
                if problem.reason == "ErrImagePull" and not await self.pod.wait_for_deletion(1):
                    message = f'Back-off pulling image "{self.spec["image"]}": {problem.message}'
                    self.report(state={"waiting": {"reason": "ImagePullBackOff", "message": message}})
                if await self.pod.wait_for_deletion(MIN_BACKOFF_S):
                    return False
            else:
                given = {
                    key: [expand(word, self.env) for word in self.spec.get(key, [])]
                    for key in ("command", "args")
                }
                default_args = [] if given["command"] else image.cmd
                self.command = (given["command"] or image.entrypoint) + (given["args"] or default_args)
                return not self.pod.deleted.is_set()

    async def _logins(self):
        logins = {}
        for reference in self.pod.spec.get("imagePullSecrets", []):
            logins |= json.loads((await self._data("secrets", reference["name"]))[".dockerconfigjson"])[
                "auths"
            ]
        return logins

    async def _data(self, collection, name):
        found = await self.pod.node.api.call(
            "GET", f"/api/v1/namespaces/{self.pod.namespace}/{collection}/{name}"
        )
        if not found:
            raise CannotStart("CreateContainerConfigError", f'{collection[:-1]} "{name}" not found')
        decode = base64.b64decode if collection == "secrets" else str.encode
        return {key: decode(value) for key, value in found.get("data", {}).items()}

    async def _variables(self):
        env = {"HOSTNAME": self.pod.name}
        for source in self.spec.get("envFrom", []):
            ((kind, reference),) = source.items()
            data = await self._data("secrets" if kind == "secretRef" else "configmaps", reference["name"])
            env |= {key: value.decode() for key, value in data.items()}
        for variable in self.spec.get("env", []):
            env[variable["name"]] = expand(variable.get("value", ""), env)
        return env

    async def _launcher(self, image):
        security = self.pod.spec.get("securityContext", {}) | self.spec.get("securityContext", {})
        uid, gid = security.get("runAsUser", image.account[0]), security.get("runAsGroup", image.account[1])
        if security.get("runAsNonRoot") and not uid:
            raise CannotStart(
                "CreateContainerConfigError", "container has runAsNonRoot and image will run as root"
            )
        self.scratch.mkdir(exist_ok=True)
        self.scratch.chmod(0o1777)
        words = [self.pod.node.bwrap, "--die-with-parent", "--cap-drop", "ALL", "--clearenv"]
        if uid or not real_users.shared_id(self.pod.spec):
            words += ["--unshare-user", "--uid", str(uid), "--gid", str(gid)]
        for capability in security.get("capabilities", {}).get("add", []):
            # A container runtime sets no ambient capabilities, so only root has any use of them.
            words += [] if uid else ["--cap-add", f"CAP_{capability}"]
        root = image.mounts if uid else self._root(image)
        shared = self.pod.spec.get("shareProcessNamespace")
        words += ["--bind", "/proc", "/proc"] if shared else ["--unshare-pid", "--proc", "/proc"]
        words += ["--dev", "/dev", "--dir", "/sys", "--bind", str(self.scratch), "/tmp", *root]
        words += [*dns_options(self.pod), *self.cgroup.mount_options(self.limit("memory"))]
        words += ["--bind", str(self.termination_log), "/dev/termination-log", *self._image_volumes(image)]
        for mount in self.spec.get("volumeMounts", []):
            source = await self._volume(mount["name"]) / mount.get("subPath", "")
            if self.pod.removed.is_set():
                raise CannotStart("ContainerCreating", "The pod has been removed")
            if not source.exists():
                source.mkdir(parents=True, exist_ok=True)
                if real_users.changes_user(self.pod.spec):
                    os.chown(source, real_users.FIRST_ID, -1)  # A kubelet makes it root's, in the fsGroup.
                    source.chmod(0o2775)
            words += ["--ro-bind" if mount.get("readOnly") else "--bind", str(source), mount["mountPath"]]
        words = _with_open_parents(words)
        words += ["--chdir", self.spec.get("workingDir", image.working_dir)]
        return words + [word for pair in self.env.items() for word in ("--setenv", *pair)]

    def _root(self, image):
        """Return bwrap's options for the image. An exec gets a new root, but needs the container's /etc."""
        if not real_users.changes_user(self.pod.spec):
            return image.mounts
        (etc := self.pod.folder / f"etc-{self.name}").mkdir(exist_ok=True)
        words = ["--dir", "/root", "--bind", str(etc), "/etc"]
        for option, source, target in zip(*[iter(image.mounts)] * 3, strict=True):
            if target in ("/etc/passwd", "/etc/group"):
                shutil.copy(source, etc)
            else:
                words += [option, source, target]
        for path in (etc, *etc.iterdir()):
            os.chown(path, real_users.FIRST_ID, real_users.FIRST_ID)
        return words

    def _image_volumes(self, image):
        """Yield bwrap's options for each VOLUME that the pod does not mount, laid out as containerd does."""
        mounted = {mount["mountPath"] for mount in self.spec.get("volumeMounts", [])}
        for path in sorted(image.volumes.keys() - mounted):
            folder = self.pod.folder / "containers" / self.name / "volumes" / secrets.token_hex(32)
            folder.mkdir(parents=True)
            if image.volumes[path].is_dir():
                shutil.copytree(image.volumes[path], folder, symlinks=True, dirs_exist_ok=True)
            yield from ("--bind", str(folder), path)

    async def _volume(self, name):
        volume = next(each for each in self.pod.spec["volumes"] if each["name"] == name)
        if claim := volume.get("persistentVolumeClaim"):
            return self.pod.node.claim_folder(self.pod.namespace, claim["claimName"])
        folder, data = self.pod.folder / f"volume-{name}", {}
        folder.mkdir(exist_ok=True)
        if "emptyDir" in volume:
            folder.chmod(0o777)
        elif "secret" in volume:
            data = await self._data("secrets", volume["secret"]["secretName"])
        elif "configMap" in volume:
            data = await self._data("configmaps", volume["configMap"]["name"])
        for item in volume.get("downwardAPI", {}).get("items", []):
            key = re.fullmatch(r"metadata\.annotations\['(.*)'\]", item["fieldRef"]["fieldPath"])[1]
            # A kubelet writes an empty file for an annotation that the pod lacks.
            data[item["path"]] = self.pod.manifest["metadata"].get("annotations", {}).get(key, "").encode()
        for key, content in data.items():
            if not (folder / key).exists():  # Another container may be reading it.
                (folder / key).write_bytes(content)
        return folder

    def is_alive(self):
        return "running" in self.status["state"] and self.process.is_alive()

    async def _run_once(self, restarts):
        self.previous_log, self.log = (self.log if restarts else None), Log()
        self.created_at = now()
        self.termination_log.write_bytes(b"")
        output, theirs = os.pipe()
        with open(os.devnull) as nothing:  # noqa: PTH123
            self.process = await self.execute(
                self.command, nothing.fileno(), theirs, theirs, is_container=True
            )
        os.close(theirs)
        started_at, self.out_of_memory, probe = now(), False, self.spec.get("readinessProbe")
        self.report(state={"running": {"startedAt": started_at}}, restartCount=restarts, ready=not probe)
        logging = asyncio.create_task(self._collect_log(output))
        tasks = [self._watch_memory(), self._stop_when_deleted(), *([self._probe(probe)] if probe else [])]
        tasks = list(map(asyncio.create_task, tasks))
        code = await self.process.exit
        for task in tasks:
            task.cancel()
        self.kill()
        await asyncio.wait([logging], timeout=1)
        reason = "OOMKilled" if self.out_of_memory else "Error" if code else "Completed"
        # The node learns of a start a moment after it, by when a short program may have ended.
        finished_at = max(started_at, format_time(self.process.exited_at))
        ending = {"exitCode": code, "reason": reason, "startedAt": started_at, "finishedAt": finished_at}
        includes_log = code and self.spec.get("terminationMessagePolicy") == "FallbackToLogsOnError"
        message = self.termination_log.read_bytes()[-4096:] or (includes_log and bytes(self.log)[-2048:])
        return ending | ({"message": message.decode(errors="replace")} if message else {})

    async def _collect_log(self, descriptor):
        await self.log.fill(await reader_of(descriptor))

    async def _stop_when_deleted(self):
        await self.pod.deleted.wait()
        while not self.process.programs():
            await asyncio.sleep(0.02)
        stopping = asyncio.create_task(self._run_hook_and_terminate())
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    self.pod.removed.wait(), self.pod.spec["terminationGracePeriodSeconds"]
                )
        finally:
            stopping.cancel()
        self.kill()

    async def _run_hook_and_terminate(self):
        if hook := self.spec.get("lifecycle", {}).get("preStop"):
            with suppress(OSError), open(os.devnull, "r+") as nothing:  # noqa: PTH123
                process = await self.execute(hook["exec"]["command"], *[nothing.fileno()] * 3)
                await asyncio.shield(process.exit)
        self.process.terminate()

    async def _watch_memory(self):
        def on_kill():
            self.out_of_memory = True

        await self.cgroup.enforce(
            self.limit("memory"), lambda: self.pod.sandbox.members(self.scratch), on_kill
        )

    async def _probe(self, probe):
        await asyncio.sleep(probe.get("initialDelaySeconds", 0))
        failures = 0
        while True:
            passed = False
            with suppress(OSError, ValueError, IndexError):
                passed = await asyncio.wait_for(self._passes(probe), probe["timeoutSeconds"])
            failures = 0 if passed else failures + 1
            if passed or failures >= probe["failureThreshold"]:
                self.report(ready=passed)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.probe_now.wait(), probe["periodSeconds"])
            self.probe_now.clear()

    async def _passes(self, probe):
        if "exec" in probe:
            with open(os.devnull, "r+") as nothing:  # noqa: PTH123
                process = await self.execute(probe["exec"]["command"], *[nothing.fileno()] * 3)
            return await asyncio.shield(process.exit) == 0
        check = probe.get("httpGet") or probe["tcpSocket"]
        named = {port.get("name"): port["containerPort"] for port in self.spec.get("ports", [])}
        port = named.get(check["port"], check["port"])
        reader, writer = await self.pod.sandbox.connect(port)
        with closing(writer):
            if "tcpSocket" in probe:
                return True
            writer.write(f"GET {check['path']} HTTP/1.1\r\nHost: {self.pod.ip}:{port}\r\n".encode())
            writer.write(b"User-Agent: kube-probe/1.34\r\nConnection: close\r\n\r\n")
            return 200 <= int((await reader.read(10240)).split()[1]) < 400
