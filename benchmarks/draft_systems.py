"""The systems that ``drafts.py`` times. Each decodes a batch of prompts greedily, step by step.

OpenVINO GenAI runs this file in its own environment, and is told what to do in lines of JSON.
"""

import itertools
import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

LONGEST_NGRAM = 3  # as in OpenVINO's own sample
Steps = Iterator[list[list[int]]]  # for each step, each row's new tokens; the first ends prefill


class Step(NamedTuple):
    seconds: float
    tokens: list[list[int]]


def take_turn(steps: Steps, seconds: float) -> list[Step]:
    """Take at least one step, and more for so many seconds. None are left if it returns none."""
    taken = []
    start = last = time.perf_counter()
    for tokens in steps:
        now = time.perf_counter()
        taken.append(Step(now - last, tokens))
        last = now
        if now - start >= seconds:
            break
    return taken


class OpenVino:
    """Continuous batching with prompt lookup. Its prefix cache saves each setting the prefill."""

    def __init__(self, folder: str, threads: int) -> None:
        import openvino_genai as og

        scheduler = og.SchedulerConfig()
        scheduler.enable_prefix_caching = True
        scheduler.cache_size = 1  # GB
        properties = {"INFERENCE_NUM_THREADS": threads, "prompt_lookup": True}
        self.pipeline = og.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
        self.request_ids = itertools.count()

    def steps(self, prompt: list[int], tokens: int, end_ids: list[int], draft: int) -> Steps:
        import openvino as ov
        import openvino_genai as og

        config = og.GenerationConfig(
            max_new_tokens=tokens,
            stop_token_ids=set(end_ids),
            num_assistant_tokens=draft,
            max_ngram_size=LONGEST_NGRAM,
        )
        ids = ov.Tensor(np.array([prompt], np.int64))
        request = self.pipeline.add_request(next(self.request_ids), ids, config)
        while self.pipeline.has_non_finished_requests():
            self.pipeline.step()
            new: list[int] = []
            while request.can_read():
                new += [token for x in request.read().values() for token in x.generated_ids]
            if new:
                yield [new]


def main(folder: str, threads: str) -> None:
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries may print what they like
    system = OpenVino(folder, int(threads))
    steps: Steps = iter(())
    for line in sys.stdin:
        command: dict[str, Any] = json.loads(line)
        if "start" in command:
            steps = system.steps(**command["start"])
        print(json.dumps(take_turn(steps, command["seconds"])), file=channel, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
