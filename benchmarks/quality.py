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

import torch

from sh_compile import Plan
from sh_compile.cli.eval import table
from sh_compile.cli.text import read_text
from sh_compile.compiler import CompileOptions, analyse
from sh_compile.evaluation import plots
from sh_compile.evaluation.calibration import calibrate_program
from sh_compile.evaluation.facts import plant
from sh_compile.evaluation.quality import Candidate, Estimate, Result, compare, evaluate
from sh_compile.files import write_json
from sh_compile.integrations.factory import build_model
from sh_compile.integrations.hub import load_model, load_tokenizer
from sh_compile.integrations.model import BudgetedModel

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


class Study:
    def __init__(self, name: str, texts: list[str]) -> None:
        self.name = name
        self.texts = texts
        self.program = analyse(load_model(name, torch.float32))
        self.tokenizer = load_tokenizer(name)

    def passages(self, places: Sequence[float], length: int) -> torch.Tensor:
        starts = [(t, t.index("\n", int(len(t) * at)) + 1) for t in self.texts for at in places]
        pieces = [text[start : start + 8 * length] for text, start in starts]
        return torch.tensor([self.tokenizer.encode(p, verbose=False)[:length] for p in pieces])

    def build(
        self, budget: int | str, policy: str = "merge", bits: int | None = None
    ) -> BudgetedModel:
        return build_model(
            self.program, CompileOptions.checked(budget, policy, bits, "eager", recall=False)
        )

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
        settings: Sequence[tuple[int | str, str, int | None]],
        places: Sequence[float],
        length: int = 1024,
        facts: int = 0,
    ) -> list[Result]:
        candidates = [Candidate(Path(str(s[0])).name, s[1], self.build(*s)) for s in settings]
        hosts = self.passages(torch.linspace(0.42, 0.92, 7).tolist(), length)[: facts // 2]
        quizzes = [plant(passage, self.tokenizer, seed) for seed, passage in enumerate(hosts)]
        original = self.program.original
        passages = self.passages(places, length)
        results = evaluate(original, candidates, passages, quizzes)
        print(f"\n{self.name}, {length} tokens, {title}\n{table(results)}", flush=True)
        name = f"quality-{Path(self.name).name}-{length}-{title}.json"
        write_json(RESULTS / name, list(map(asdict, results)))
        return results


def five_times(study: Callable[[str], Study]) -> None:
    smol = study(SMOL)
    plan = smol.plan(205, 1024)
    settings = [(205, "merge", None), (205, "merge", 4), (plan, "merge", None), (plan, "merge", 4)]
    smol.measure("others", settings[:3], OTHERS)
    settings += [(205, policy, None) for policy in POLICIES[1:]]
    results = smol.measure("reference", settings, REFERENCE, facts=40)
    plots.plot_quality(results, f"{SMOL}, 1024 tokens, 205 slots a head", RESULTS / "quality.png")


def other_models(study: Callable[[str], Study]) -> None:
    for name in OTHER_MODELS:
        extra = [(205, "merge", 4)] * (name == GPT2)
        study(name).measure("reference", [(205, p, None) for p in POLICIES] + extra, REFERENCE)
        if extra:
            study(name).measure("others", [(205, "merge", None), *extra], OTHERS)


def twenty_times(study: Callable[[str], Study]) -> None:
    smol = study(SMOL)
    plan = smol.plan(576, 2048, CALIBRATION[:1])
    nbytes = smol.build(plan, bits=4).new_cache().nbytes
    half_precision = smol.build(plan).engine.layout.full_cache_bytes(4000) // 2
    print(
        f"mean {Plan.load(plan).mean:.0f} slots: 1/{half_precision / nbytes:.2f} of a float16 cache"
    )
    for title, places in (("reference", REFERENCE), ("others", OTHERS)):
        smol.measure(title, [(plan, "merge", 4)], places, length=4000)


@torch.no_grad()
def drift(study: Callable[[str], Study], budget: int = 205) -> None:
    """Whether rounding piles up as slots are merged again and again."""
    smol = study(SMOL)
    models = {bits: smol.build(budget, bits=bits) for bits in (None, 8, 4)}
    spans = {"1 to 4": (1, 4), "1 to 16": (1, 16), "13 to 16": (13, 16)}  # in budgets
    kl = collections.defaultdict(list)
    for pair in smol.passages(REFERENCE, 16 * budget).split(2):
        references = {"full": smol.program.original(pair)}
        for bits, lm in models.items():
            logits = lm(pair).logits
            for (name, reference), (span, (start, end)) in product(
                references.items(), spans.items()
            ):
                rows = (x[:, start * budget : end * budget] for x in (logits, reference, pair))
                kl[bits, name, span] += [compare(*row)[1] for row in zip(*rows, strict=True)]
            references.setdefault("unquantised", logits)
    for (bits, name, span), values in kl.items():
        mean, error = astuple(Estimate.of(values))
        print(f"bits {bits}, KL to the {name} cache, {span} budgets: {mean:.4f} ± {error:.4f}")


@torch.no_grad()
def weights(study: Callable[[str], Study], length: int = 384) -> None:
    """Nothing is evicted. The native kernels run, so the products' inputs are rounded too."""
    for size in ("135M", "360M", "1.7B"):
        model = study(SMOL.replace("135M", size))
        passages = model.passages(REFERENCE, length)
        expected = model.program.original(passages)
        for bits in (8, 4):
            lm = build_model(model.program, CompileOptions.checked(length, weight_bits=bits))
            lm.engine.runner.first_tokens = passages.numel() + 1000  # so that nothing is compiled
            rows = zip(lm(passages).logits[:, :-1], expected[:, :-1], passages[:, 1:], strict=True)
            loss, kl, _ = map(Estimate.of, zip(*(compare(*row) for row in rows), strict=True))
            print(
                f"{size}, {bits} bits: KL {astuple(kl)}, log perplexity ratio {astuple(loss)}",
                flush=True,
            )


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
