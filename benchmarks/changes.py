"""What it costs to notice that a model has changed since ``transform``.

    python benchmarks/changes.py [MODEL] [--weight-bits 8] [--backend eager]

Each check is timed right after a decode step, which has emptied the processor's caches.
"""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM

import sh_compile


def seconds(function):
    start = time.thread_time()
    function()
    return time.thread_time() - start


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weight-bits", type=int)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    torch.set_num_threads(1)  # so that the thread's processor time is all of the time
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    lm = sh_compile.transform(model, 800, backend=args.backend, weight_bits=args.weight_bits)
    cache = lm(torch.arange(100, 200)[None], logits_to_keep=1).cache
    token = torch.tensor([[100]])
    lm(token, cache=cache)

    watch = lm.engine.watch
    checks = {
        "each step of the engine": (watch.check_step, args.steps),
        "a call with one token": (watch.check_quickly, args.steps),
        "any other call": (watch.check_fully, 5),
    }
    steps = []
    means = {}
    for name, (check, repeats) in checks.items():
        times = []
        for _ in range(repeats):
            steps.append(seconds(lambda: lm(token, cache=cache)))
            times.append(seconds(check))
        means[name] = statistics.mean(times)
    step = statistics.median(steps)
    print(f"a decode step: {1e3 * step:.1f} ms")
    for name, taken in means.items():
        print(f"the check at {name}: {1e3 * taken:.3f} ms, {taken / step:.2%} of a step")


if __name__ == "__main__":
    main()
