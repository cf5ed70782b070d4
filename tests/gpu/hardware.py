"""What `make gpu` runs: the GPU tests and then the benchmark, within a time limit.

    python -m tests.gpu.hardware [--minutes 10] [--output build/gpu]

Time on a GPU is scarce. So each stage is stopped when its share is spent, and all that it has to
say is in a file by then.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = ["tests/gpu"]
TESTS_SHARE = 0.5  # of the time. The benchmark gets all that is left.
SPARE_SECONDS = 15
MOST_WORKERS = 16
DESCRIBE = """
import importlib.metadata, torch
for package in importlib.metadata.distributions():
    if (package.name or "").startswith(("torch", "triton", "transformers", "onnx", "nvidia")):
        print(package.name, package.version)
print(torch.cuda.get_device_properties())
"""


def run_stage(arguments, log, seconds):
    """Run Python with its output in a file, and return whether it succeeded in time."""
    print(f"{log}: up to {seconds:.0f} s", flush=True)
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *map(str, arguments)],
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=ROOT,
            env=environment,
            start_new_session=True,
        )
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            print(f"\nStopped after {seconds:.0f} s.", file=output)
            return False
        finally:
            with contextlib.suppress(ProcessLookupError):  # its workers must let go of the GPU too
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def pytest_arguments(results):
    arguments = ["-m", "pytest", "-q", "-m", "gpu and not slow", *TESTS]
    arguments += ["--continue-on-collection-errors", "-p", "tests.gpu.results"]
    arguments += [f"--results={results}"]
    if importlib.util.find_spec("xdist"):
        workers = min(max(len(os.sched_getaffinity(0)) - 1, 1), MOST_WORKERS)
        arguments += [f"--numprocesses={workers}", "--maxschedchunk=1"]  # which keeps their order
    return arguments


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--output", type=Path, default=ROOT / "build/gpu")
    args = parser.parse_args()
    folder = args.output.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    end = time.monotonic() + 60 * args.minutes - SPARE_SECONDS

    def left():
        return end - time.monotonic()

    if not run_stage(["-c", DESCRIBE], folder / "environment.txt", left()):
        sys.exit(f"torch cannot use a GPU here: see {folder / 'environment.txt'}")
    tests = pytest_arguments(folder / "results.txt")
    passed = run_stage(tests, folder / "pytest.txt", TESTS_SHARE * left())
    benchmark = ["benchmarks/gpu.py", "--profile", "--output", folder / "benchmark.json"]
    measured = run_stage(benchmark, folder / "benchmark.txt", left())
    for name in ("pytest.txt", "benchmark.txt"):
        print(*(folder / name).read_text().splitlines()[-12:], sep="\n")
    sys.exit(0 if passed and measured else 1)


if __name__ == "__main__":
    main()
