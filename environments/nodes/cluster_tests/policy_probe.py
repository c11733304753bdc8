"""The program in both pods of the test of NetworkPolicies. It runs in the guest's image, with no Kimo there.

serve PORT...                                       answers on each port, and opens them in that order
connect CONTROL INGRESS EGRESS GRACE_S TIMEOUT_S    tries three `address:port`, and prints a verdict
"""

import select
import socket
import sys
import time
from collections.abc import Callable

GREETING = b"kimo"
ENFORCED, NOT_ENFORCED = "enforced", "not enforced:"
# The control port gets less time than a forbidden one, so that a slow network does not pass for a policy.
CONTROL_TIMEOUT_S, FORBIDDEN_TIMEOUT_S = 1.5, 3
BLOCKED_ROUNDS = 2
SERVE_S = 1800


def serve(ports: list[int]) -> None:
    """Greet each caller of these ports. Return once none has called for long, in case Kimo is gone."""
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    listeners = [socket.create_server(("", port), family=family, dualstack_ipv6=has_ipv6) for port in ports]
    while ready := select.select(listeners, [], [], SERVE_S)[0]:
        try:
            with ready[0].accept()[0] as caller:
                caller.sendall(GREETING)
        except OSError:
            continue


def answers(address: str, timeout_s: float) -> bool:
    """Return whether the server greets at that address. A proxy may accept a call and then drop it."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout_s) as connection:
            return connection.recv(len(GREETING)) == GREETING
    except OSError:
        return False


def judge(
    control: str,
    forbidden: dict[str, str],
    grace_s: float,
    timeout_s: float,
    answers: Callable[[str, float], bool],
) -> str:
    """Return ENFORCED, or NOT_ENFORCED and the names of the open addresses, or "" if the network fails.

    A round counts only if the control address answers before and after each forbidden one. A policy agent may
    take a moment over a new pod, so an open address is tried again for `grace_s`.
    """
    deadline, first_answer_at, blocked_rounds = time.monotonic() + timeout_s, None, 0
    while time.monotonic() < deadline:
        reached, is_sound = [], answers(control, CONTROL_TIMEOUT_S)
        for name, address in forbidden.items():
            if is_sound and answers(address, FORBIDDEN_TIMEOUT_S):
                reached.append(name)
            is_sound = is_sound and answers(control, CONTROL_TIMEOUT_S)
        blocked_rounds = blocked_rounds + 1 if is_sound and not reached else 0
        if blocked_rounds == BLOCKED_ROUNDS:
            return ENFORCED
        if reached:
            first_answer_at = first_answer_at or time.monotonic()
            if time.monotonic() - first_answer_at >= grace_s:
                return " ".join([NOT_ENFORCED, *reached])
        time.sleep(0.5)
    return ""


def main(verb: str, *arguments: str) -> None:
    if verb == "serve":
        serve([int(port) for port in arguments])
        return
    control, ingress, egress, grace_s, timeout_s = arguments
    verdict = judge(
        control, {"ingress": ingress, "egress": egress}, float(grace_s), float(timeout_s), answers
    )
    if not verdict:
        sys.exit("One pod cannot reliably reach another on a port that their policies allow")
    sys.stdout.write(f"{verdict}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
