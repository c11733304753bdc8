import socket
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from environments.runtime.local import protocol
from environments.runtime.pod import Pod
from environments.runtime.spec import PodRef, PodSpec
from environments.runtime.workloads import Declined, Notice, Rejected, RuntimeUnavailable

TIMEOUT_S = 5


class LocalWorkloads:
    def __init__(self, node_socket: Path) -> None:
        self.node_socket = node_socket

    def create(self, spec: PodSpec) -> None:
        if refusal := self._ask(protocol.Create(spec), str | None):
            raise _error(refusal)

    def deploy(self, spec: PodSpec) -> dict[str, int]:
        answer = self._ask(protocol.Deploy(spec), dict[str, int] | str)
        if isinstance(answer, str):
            raise _error(answer)
        return answer

    def withdraw(self, ref: PodRef) -> bool:
        return self._ask(protocol.Withdraw(ref), bool)

    def assign(self, pod: Pod, project: str) -> None:
        self._ask(protocol.Assign(pod.uid, project), None)

    def list(self, owner_id: str | None = None, *, ip: str | None = None) -> Sequence[Pod]:
        return [pod for pod in self._ask(protocol.List(owner_id), Sequence[Pod]) if ip in (None, pod.ip)]

    def delete(self, pod: Pod, *, force: bool = False) -> None:
        self._ask(protocol.Delete(pod.uid, force), None)

    def logs(self, pod: Pod, lines: int, service: str = "") -> str:
        return self._ask(protocol.Logs(pod.uid, lines, service), str)

    def watch(self) -> Generator[Notice, None, None]:
        return self._answers(protocol.Watch(), Notice)

    def attachments(self) -> Sequence[PodRef]:
        return self._ask(protocol.Deployments(), Sequence[PodRef])

    def release(self, ref: PodRef) -> None:
        pass  # The node keeps no policy and no secrets.

    def _ask(self, request: protocol.Request, shape: Any) -> Any:
        with closing(self._answers(request, shape)) as answers:
            return next(answers)

    def _answers(self, request: protocol.Request, shape: Any) -> Generator[Any, None, None]:
        try:
            with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
                connection.settimeout(TIMEOUT_S)
                connection.connect(str(self.node_socket))
                connection.sendall(msgspec.json.encode(request) + b"\n")
                for line in lines:
                    yield msgspec.json.decode(line, type=shape)
        except (OSError, msgspec.DecodeError) as error:
            raise RuntimeUnavailable(f"The local node cannot be reached: {error}") from None
        raise RuntimeUnavailable("The local node hung up.")


def _error(refusal: str) -> Declined | Rejected:
    return Declined(refusal) if refusal == protocol.NO_FREE_PORT else Rejected(refusal)
