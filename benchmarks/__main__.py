import argparse
import tempfile
from pathlib import Path

from benchmarks import ctf, gateway, invoice, memory, pool, sandbox, snapshot, wake

BENCHMARKS = {
    "wake": wake.run,
    "pool": pool.run,
    "ctf": ctf.run,
    "sandbox": sandbox.run,
    "snapshot": snapshot.run,
    "invoice": invoice.run,
    "gateway": gateway.run,
    "memory": memory.run,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("name", nargs="?", choices=list(BENCHMARKS), help="all of them, unless given")
chosen = parser.parse_args().name
for name in [chosen] if chosen else BENCHMARKS:
    with tempfile.TemporaryDirectory() as folder:
        print(f"\n{name}")
        BENCHMARKS[name](Path(folder))
