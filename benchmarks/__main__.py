import argparse
import sys
import tempfile
import time
import traceback
from importlib import import_module
from pathlib import Path

from benchmarks.figures import Skipped, row

BENCHMARKS = (
    "wake",
    "pool",
    "ctf",
    "sandbox",
    "containers",
    "snapshot",
    "invoice",
    "gateway",
    "fairness",
    "idle",
    "scale",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "names", nargs="*", metavar="name", help=f"of {', '.join(BENCHMARKS)}; all by default"
    )
    names, failed = parser.parse_args().names or BENCHMARKS, []
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"There is no benchmark named {', '.join(unknown)}. There are {', '.join(BENCHMARKS)}.")
    row("What", "Figure", "Against", "Ratio", "Target")
    print("|---" * 5 + "|")
    for name in names:
        row(f"**[{name}](#{name})**")
        began = time.monotonic()
        try:
            with tempfile.TemporaryDirectory() as folder:
                import_module(f"benchmarks.{name}").run(Path(folder))
            print(f"{name} took {time.monotonic() - began:.0f} s.", file=sys.stderr)
        except Skipped as reason:
            row("Skipped", str(reason))
        except (Exception, SystemExit):  # The other benchmarks still run.
            traceback.print_exc()
            failed.append(name)
    if failed:
        raise SystemExit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
