"""The figures of docs/quality.md.

    python benchmarks/quality.py TEXT [TEXT ...] [--only SECTION ...]

Plans are calibrated on the first 35% of each text. The *reference* passages start at the first line
break after 42% and 50% of each text, and the *other* passages after 62% and 75%.
"""

import argparse
import collections
import functools
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from sh_compile import Plan
from sh_compile.cli.eval import format_results
from sh_compile.cli.text import read_text
from sh_compile.compiler import CompileOptions, analyse
from sh_compile.evaluation import plots
from sh_compile.evaluation.calibration import calibrate_program
from sh_compile.evaluation.needles import NEEDLES_PER_SAMPLE, insert_needles
from sh_compile.evaluation.quality import Candidate, Estimate, Result, compare_logits, evaluate
from sh_compile.files import write_json
from sh_compile.integrations.factory import build_model
from sh_compile.integrations.hub import load_model, load_tokenizer
from sh_compile.integrations.model import BudgetedModel
from sh_compile.ops.quantized_weights import BLOCK, QUANTIZED_LINEAR
from sh_compile.passes import attribute

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
OTHER_MODELS = [GPT2, "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-360M-Instruct"]
POLICIES = ["merge", "scissorhands", "h2o", "window"]
REFERENCE = (0.42, 0.50)
OTHERS = (0.62, 0.75)
CALIBRATION = (0.10, 0.25)
RESULTS = Path(__file__).with_name("results")


def paragraphs(text: str) -> str:
    """Join hard-wrapped lines, if the text has them."""
    wrapped = sum(len(line) > 100 for line in text.splitlines()) < 10
    return re.sub(r"(?<=\S)\n(?=\S)", " ", text) if wrapped else text


class Setting(NamedTuple):
    budget: int | str  # slots, or the path of a plan
    policy: str = "merge"
    kv_bits: int | None = None


class Study:
    """One analysed model, and the texts that it is measured on. Recall is off throughout."""

    def __init__(self, name: str, texts: list[str]) -> None:
        self.name = name
        self.texts = texts
        self.program = analyse(load_model(name, torch.float32))
        self.tokenizer = load_tokenizer(name)

    def passages(self, places: Sequence[float], length: int) -> torch.Tensor:
        """Cut a passage at the first line break after each of these shares of each text."""
        passages = []
        for text, place in product(self.texts, places):
            start = text.index("\n", int(len(text) * place)) + 1
            ids = self.tokenizer.encode(text[start : start + 8 * length], verbose=False)
            passages.append(ids[:length])
        return torch.tensor(passages)

    def build(self, setting: Setting) -> BudgetedModel:
        options = CompileOptions.checked(**setting._asdict(), backend="eager", recall=False)
        return build_model(self.program, options)

    def plan(self, mean: int, length: int, places: Sequence[float] = CALIBRATION) -> str:
        path = RESULTS / f"plan-{mean}.json"
        if not path.exists():
            start = time.perf_counter()
            passages = self.passages(places, length)
            calibrate_program(self.program, passages, CompileOptions.checked(mean)).save(path)
            print(f"calibrated {path.name} in {time.perf_counter() - start:.0f} s")
        return str(path)

    def measure(
        self,
        title: str,
        settings: Sequence[Setting],
        places: Sequence[float],
        *,
        length: int = 1024,
        facts: int = 0,
    ) -> list[Result]:
        candidates = [
            Candidate(Path(str(setting.budget)).name, setting.policy, self.build(setting))
            for setting in settings
        ]
        haystacks = self.passages(torch.linspace(0.42, 0.92, 7).tolist(), length)
        needle_samples = [
            insert_needles(haystack, self.tokenizer, seed)
            for seed, haystack in enumerate(haystacks[: facts // NEEDLES_PER_SAMPLE])
        ]
        original = self.program.original
        passages = self.passages(places, length)
        results = evaluate(original, candidates, passages, needle_samples)
        print(f"\n{self.name}, {length} tokens, {title}\n{format_results(results)}", flush=True)
        name = f"quality-{Path(self.name).name}-{length}-{title}.json"
        write_json(RESULTS / name, list(map(asdict, results)))
        return results


def five_times(study: Callable[[str], Study]) -> None:
    smol = study(SMOL)
    plan = smol.plan(205, 1024)
    settings = [Setting(205), Setting(205, kv_bits=4), Setting(plan), Setting(plan, kv_bits=4)]
    smol.measure("others", settings[:3], OTHERS)
    settings += [Setting(205, policy) for policy in POLICIES[1:]]
    results = smol.measure("reference", settings, REFERENCE, facts=40)
    plots.plot_quality(results, f"{SMOL}, 1024 tokens, 205 slots a head", RESULTS / "quality.png")


def other_models(study: Callable[[str], Study]) -> None:
    for name in OTHER_MODELS:
        settings = [Setting(205, policy) for policy in POLICIES]
        if name == GPT2:
            settings.append(Setting(205, kv_bits=4))
        study(name).measure("reference", settings, REFERENCE)
        if name == GPT2:
            study(name).measure("others", [Setting(205), Setting(205, kv_bits=4)], OTHERS)


def twenty_times(study: Callable[[str], Study]) -> None:
    smol = study(SMOL)
    plan = smol.plan(576, 2048, CALIBRATION[:1])
    nbytes = smol.build(Setting(plan, kv_bits=4)).new_cache().nbytes
    half_precision = smol.build(Setting(plan)).engine.layout.full_cache_bytes(4000) // 2
    print(
        f"mean {Plan.load(plan).mean:.0f} slots: 1/{half_precision / nbytes:.2f} of a float16 cache"
    )
    for title, places in (("reference", REFERENCE), ("others", OTHERS)):
        smol.measure(title, [Setting(plan, kv_bits=4)], places, length=4000)


@torch.no_grad()
def drift(study: Callable[[str], Study], budget: int = 205) -> None:
    """Measure whether quantization error piles up as slots are merged again and again."""
    smol = study(SMOL)
    models = {bits: smol.build(Setting(budget, kv_bits=bits)) for bits in (None, 8, 4)}
    spans = {"1 to 4": (1, 4), "1 to 16": (1, 16), "13 to 16": (13, 16)}  # in budgets
    kl = collections.defaultdict(list)
    for pair in smol.passages(REFERENCE, 16 * budget).split(2):
        references = {"full": smol.program.original(pair)}
        for bits, lm in models.items():
            logits = lm(pair).logits
            for (name, reference), (span, (start, end)) in product(
                references.items(), spans.items()
            ):
                scored = slice(start * budget, end * budget)
                for actual, expected, ids in zip(logits, reference, pair, strict=True):
                    comparison = compare_logits(actual[scored], expected[scored], ids[scored])
                    kl[bits, name, span].append(comparison.kl)
            references.setdefault("unquantized", logits)
    for (bits, name, span), values in kl.items():
        mean, error = astuple(Estimate.of(values))
        print(f"bits {bits}, KL to the {name} cache, {span} budgets: {mean:.4f} ± {error:.4f}")


def bits_a_weight(lm: BudgetedModel) -> float:
    """Return the mean bits of the layers' weights, with their scales and their inputs' factors."""
    graph = lm.graph_module
    *layers, _head = graph.graph.find_nodes(op="call_function", target=QUANTIZED_LINEAR)
    nbytes = count = 0
    for layer in layers:
        x, packed, scales, _ = layer.args
        constants = [packed, scales, *(n for n in x.all_input_nodes if "factors" in n.name)]
        nbytes += sum(attribute(graph, node).nbytes for node in constants)
        count += attribute(graph, scales).numel() * BLOCK
    return 8 * nbytes / count


@torch.no_grad()
def weights(study: Callable[[str], Study], length: int = 384) -> None:
    """Measure quantized weights, with nothing evicted. The kernels quantize activations too."""
    for size in ("135M", "360M", "1.7B"):
        model = study(SMOL.replace("135M", size))
        passages = model.passages(REFERENCE, length)
        expected = model.program.original(passages)
        for bits in (8, 4):
            start = time.perf_counter()
            options = CompileOptions.checked(length, weight_bits=bits, recall=False)
            lm = build_model(model.program, options)
            print(f"{size}, {bits_a_weight(lm):.3f} bits, in {time.perf_counter() - start:.0f} s:")
            lm.engine.runner.first_tokens = passages.numel() + 1000  # so that nothing is compiled
            print(loss_of(lm(passages).logits, expected, passages), flush=True)


def loss_of(logits: torch.Tensor, expected: torch.Tensor, passages: torch.Tensor) -> str:
    """Describe how far the passages' logits are from the expected ones, with standard errors."""
    rows = zip(logits[:, :-1], expected[:, :-1], passages[:, 1:], strict=True)
    comparisons = [compare_logits(ours, theirs, ids) for ours, theirs, ids in rows]
    loss = Estimate.of([comparison.extra_loss for comparison in comparisons])
    kl = Estimate.of([comparison.kl for comparison in comparisons])
    return f"KL {astuple(kl)}, log perplexity ratio {astuple(loss)}"


SECTIONS = {f.__name__: f for f in (five_times, other_models, twenty_times, drift, weights)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    args = parser.parse_args()
    RESULTS.mkdir(exist_ok=True)
    texts = [paragraphs(read_text(path)) for path in args.texts]
    study = functools.lru_cache(1)(lambda name: Study(name, texts))
    for section in args.only:
        SECTIONS[section](study)
