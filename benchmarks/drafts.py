"""docs/drafts.md: decoding with drafts against without, and against OpenVINO's prompt lookup.

    python benchmarks/drafts.py MODEL SPEC_BENCH [--tasks NAME ...] [--cases N] [--no-peer]

MODEL is a chat model: a saved or exported folder, or a hub id, which gets 8 bits for weights and
cache. SPEC_BENCH is a JSON file whose "tasks" maps the name of each of Spec-Bench's tasks to a list
of chats, each a list of the user's turns.

Only decoding is timed, greedily. The systems take turns, so that all meet the same load. A loop is
easy to draft, so a reply counts only up to where it begins one.
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import draft_cases
import numpy as np
import peers
import torch
from draft_systems import Step, Steps, take_turn

from sh_compile.files import write_json
from sh_compile.generation import FixedBatch, Request, Scheduler, to_ids
from sh_compile.layout.formats.folders import read_manifest
from sh_compile.layout.formats.onnx_manifest import OnnxManifest
from sh_compile.loading import LoadedModel, LoadOptions, TokenizerNeed, open_model
from sh_compile.loading.options import is_compiled_folder
from sh_compile.runtime import Cache, DraftUse

TURN = 0.5  # seconds
PLAIN = "without drafts"
DRAFTS = "with drafts"
PEER_TASKS = "edit_text", "edit_code", "summarization", "rag"
# The tasks that give the rows of a batch their prompts.
BATCHES = {
    "batch_mixed": ("edit_text", "chat", "math_reasoning", "translation"),
    "batch_edits": ("edit_text", "edit_code", "edit_text", "edit_code"),
}
WARM_UP_TOKENS = 300  # enough that prefill is compiled
Turn = Callable[[float], list[Step]]  # takes steps for about so many seconds


@dataclass
class Total:
    """What one system has done on one task."""

    tokens: int = 0
    seconds: float = 0
    replies: list[list[int]] = field(default_factory=list)
    loops: int = 0

    def add(self, steps: list[Step]) -> None:
        """Count the longest reply up to its loop, since a batch takes as long as that."""
        rows = list(zip(*(step.tokens for step in steps), strict=True))
        replies = [[token for new in row for token in new] for row in rows]
        cuts = list(map(draft_cases.loop_start, replies))
        lengths = [cut or len(reply) for cut, reply in zip(cuts, replies, strict=True)]
        self.replies += replies
        self.loops += sum(cut is not None for cut in cuts)
        longest = int(np.argmax(lengths))
        written = np.cumsum(list(map(len, rows[longest])))
        last = int(np.searchsorted(written, lengths[longest]))
        self.tokens += lengths[longest] - int(written[0])
        self.seconds += sum(step.seconds for step in steps[1 : last + 1])

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class Ours:
    def __init__(self, model: LoadedModel, tokens: int) -> None:
        self.model = model
        self.params = model.default_params().updated({"max_new_tokens": tokens, "temperature": 0})
        self.uses: list[DraftUse] = []  # of the replies so far

    def ids(self, prompt: str) -> np.ndarray:
        chat = [{"role": "user", "content": prompt}]
        return to_ids(chat, self.model.tokenizer, self.model.engine)

    def turns(self, prompts: list[np.ndarray]) -> dict[str, Turn]:
        """Prefill the prompts once for both sides, as far as that changes nothing."""
        engine = self.model.engine
        cache = engine.new_cache(len(prompts))
        engine.extend(cache, [ids[:-2][: engine.recall_point(ids, pin=0)] for ids in prompts])
        return {
            name: functools.partial(take_turn, self._steps(cache.clone(), prompts, name == DRAFTS))
            for name in (PLAIN, DRAFTS)
        }

    def _steps(self, cache: Cache, prompts: list[np.ndarray], speculate: bool) -> Steps:
        engine = self.model.engine
        batch = FixedBatch(engine, cache, is_callers=False)
        scheduler = Scheduler(engine, batch, self.model.reply_factory)
        params = self.params.updated({"speculate": speculate})
        for row, prompt in enumerate(prompts):
            scheduler.add(Request(0, prompt, {row: params}, is_chat=True))
        while scheduler.has_work:
            if outputs := scheduler.step_or_raise():
                self.uses += [x.draft_use for x in outputs if x.finish_reason]
                yield [[x.token for x in outputs if x.choice == row] for row in range(len(prompts))]


class Peer:
    """OpenVINO GenAI in a process of its own, which waits between its turns."""

    def __init__(self, process: subprocess.Popen[str], ours: Ours) -> None:
        self.process = process
        self.ours = ours

    def turns(self, prompt: np.ndarray, lengths: list[int]) -> dict[str, Turn]:
        """It decodes one reply at a time, so each length of draft waits for the one before."""
        params = self.ours.params
        case = {"prompt": prompt.tolist(), "tokens": params.max_new_tokens}
        case["end_ids"] = list(params.eos_token_id)
        return {
            f"OpenVINO, drafts of {length}": self._turn([{"start": case | {"draft": length}}])
            for length in lengths
        }

    def _turn(self, unsent: list[dict[str, object]]) -> Turn:
        def turn(seconds: float) -> list[Step]:
            command = (unsent.pop() if unsent else {}) | {"seconds": seconds}
            print(json.dumps(command), file=self.process.stdin, flush=True)
            return [Step(*step) for step in json.loads(self.process.stdout.readline())]

        return turn


@contextlib.contextmanager
def started_peer(ours: Ours, model: str, threads: int) -> Iterator[Peer]:
    script = Path(__file__).with_name("draft_systems.py")
    folder = peers.converted("openvino", model, 8)
    command = list(map(str, [peers.python_for("openvino"), script, folder, threads]))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=os.environ | peers.QUIET, **pipes) as process:
        yield Peer(process, ours)


def in_turns(lanes: list[dict[str, Turn]]) -> dict[str, list[Step]]:
    """Let the lanes take turns. Those in one lane run one after the other."""
    steps = defaultdict[str, list[Step]](list)
    while lanes := [lane for lane in lanes if lane]:
        for lane in lanes:
            name, turn = next(iter(lane.items()))
            if taken := turn(TURN):
                steps[name] += taken
            else:
                del lane[name]
    return steps


def measure(
    ours: Ours, peer: Peer | None, cases: list[list[np.ndarray]], peer_lengths: list[int]
) -> dict[str, Total]:
    totals = defaultdict[str, Total](Total)
    for prompts in cases:
        lanes = [{name: turn} for name, turn in ours.turns(prompts).items()]
        if peer is not None:
            lanes.append(peer.turns(prompts[0], peer_lengths))
        for name, steps in in_turns(lanes).items():
            totals[name].add(steps)
    return totals


def cases_of(task: str, prompts: dict[str, list[str]], count: int) -> list[list[str]]:
    """Return batches of prompts, from the half of each task that no constant was tuned on."""
    unused = {name: iter(each[len(each) // 2 :]) for name, each in prompts.items()}
    names = BATCHES.get(task, [task])
    batches = [[next(unused[name], None) for name in names] for _ in range(count)]
    return [batch for batch in batches if None not in batch]


def row(task: str, totals: dict[str, Total], uses: list[DraftUse]) -> str:
    plain, drafts = totals[PLAIN], totals[DRAFTS]
    drafted, accepted = np.sum(uses, 0)
    same = sum(a == b for a, b in zip(plain.replies, drafts.replies, strict=True))
    cells = [task, len(drafts.replies), f"{plain.rate:.1f}", f"{drafts.rate:.1f}"]
    cells += [f"{drafts.rate / plain.rate:.2f}x", f"{accepted} of {drafted}", drafts.loops, same]
    others = {name: total.rate for name, total in totals.items() if name not in (PLAIN, DRAFTS)}
    if others:
        best = max(others, key=others.__getitem__)
        cells += [f"{others[best]:.1f} ({best})", f"{drafts.rate / others[best]:.2f}x"]
    return f"| {' | '.join(map(str, cells))} |"


def opened(name: str, threads: int) -> tuple[LoadedModel, str]:
    """Return the model, and the name of its original."""
    torch.set_num_threads(threads)
    if not is_compiled_folder(name):
        options = LoadOptions(compile_options={"weight_bits": 8, "kv_bits": 8})
        return open_model(name, options, TokenizerNeed.CHAT), name
    manifest = read_manifest(name)
    options = LoadOptions(threads=threads if isinstance(manifest, OnnxManifest) else None)
    return open_model(name, options, TokenizerNeed.CHAT), manifest.source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("spec_bench", type=Path)
    parser.add_argument("--tasks", nargs="+", help="default: all, and two batches of 4")
    parser.add_argument("--cases", type=int, default=10, help="of each task, at most")
    parser.add_argument("--tokens", type=int, default=128, help="of a reply, at most")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--peer-drafts", type=int, nargs="+", default=[2, 5, 10], help="lengths")
    args = parser.parse_args()
    prompts = draft_cases.tasks(args.spec_bench)
    model, source = opened(args.model, args.threads)
    ours = Ours(model, args.tokens)
    peers.RESULTS.mkdir(exist_ok=True)

    titles = ["task", "replies", f"tokens/s {PLAIN}", DRAFTS, "ratio", "accepted", "loop"]
    titles += ["same ids", "the peer at its best", "ratio"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    with contextlib.ExitStack() as stack:
        warm_up = Ours(model, tokens=3)
        peer = None
        if args.peer:
            peer = stack.enter_context(started_peer(ours, source, args.threads))
            in_turns([Peer(peer.process, warm_up).turns(np.arange(10).repeat(2), [2])])
        warmed = set()
        for task in args.tasks or [*prompts, *BATCHES]:
            cases = [list(map(ours.ids, batch)) for batch in cases_of(task, prompts, args.cases)]
            if (rows := len(cases[0])) not in warmed:
                measure(warm_up, None, [[np.arange(WARM_UP_TOKENS // rows)] * rows], [])
                warmed.add(rows)
            ours.uses.clear()
            totals = measure(ours, peer if task in PEER_TASKS else None, cases, args.peer_drafts)
            print(row(task, totals, ours.uses), flush=True)
            results = {name: vars(total) for name, total in totals.items()}
            write_json(peers.RESULTS / f"drafts-{task}.json", results)


if __name__ == "__main__":
    main()
