"""Fuzz the compiler with random decoders, or the stored formats with random damage.

python -m tests.fuzz decoders|files [--count N] [--seed FIRST] [--jobs N]

It prints its counts as it goes, with the seed from which an interrupted run can go on.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}

from . import damage, differential


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=["decoders", "files"])
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        work = differential.attempt
        workers = {"initializer": differential.prepare, "maxtasksperchild": 250}
        if args.target == "files":
            work = functools.partial(damage.attempt, damage.write_files(Path(folder)))
            workers = {}  # they trace nothing, and so neither need warming up nor grow
        with multiprocessing.get_context("spawn").Pool(args.jobs, **workers) as pool:
            for verdict in pool.imap(work, range(args.seed, args.seed + args.count)):
                counts[verdict] += 1
                if counts.total() % 25 == 0 or counts.total() == args.count:
                    print(f"before seed {args.seed + counts.total()}: {dict(counts)}", flush=True)
    sys.exit(any(verdict.startswith("FAILED") for verdict in counts))


if __name__ == "__main__":
    main()
