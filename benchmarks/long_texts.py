"""docs/recall.md past the position limit: perplexity, memory and the time to search.

    python benchmarks/long_texts.py TEXT [TEXT ...] [--only SECTION ...]

Tokens are from past 42% of each text.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from quality import GPT2, SMOL, paragraphs
from systems import peak_bytes

import sh_compile
from sh_compile.cli.text import read_text
from sh_compile.integrations.generate import CACHE
from sh_compile.integrations.hub import load_model, load_tokenizer
from sh_compile.runtime import Cache
from sh_compile.runtime.key_index import KeyIndex
from sh_compile.runtime.recall import QUESTION
from sh_compile.runtime.tokens import TokenIds

PIECE = 500  # tokens in a call
AFTER = 64  # tokens that count as just after a restart
SHORT_HISTORY = 4_000
LONG_HISTORY = 1_000_000
DECODED = 512  # tokens, over which the rare searches of a long history are spread


def tokens_of(name: str, texts: list[str]) -> list[torch.Tensor]:
    """For each text, its tokens and then those of the others."""
    tokenizer = load_tokenizer(name)
    parts = [tokenizer.encode(text[len(text) * 42 // 100 :], verbose=False) for text in texts]
    return [
        torch.tensor([[t for part in parts[n:] + parts[:n] for t in part]])
        for n in range(len(parts))
    ]


def losses(model: Callable, cache: object, tokens: torch.Tensor) -> torch.Tensor:
    """Prefill the tokens into ``cache``, and return the loss of each but the first."""
    each = []
    pieces = tokens[:, :-1].split(PIECE, 1)
    shifted = tokens[:, 1:].split(PIECE, 1)
    for piece, targets in zip(pieces, shifted, strict=True):
        output = model(piece.to(model.device), **{CACHE: cache})
        cache = output[CACHE]
        each.append(
            torch.nn.functional.cross_entropy(
                output.logits[0], targets[0].to(model.device), reduction="none"
            )
        )
    return torch.cat(each).cpu()


def perplexity(name: str, budget: int, texts: list[str], device: str) -> None:
    """A passage as long as the limit, after ten times the limit, against the passage alone."""
    model = load_model(name, torch.float32).to(device)
    lm = sh_compile.transform(model, budget, backend="eager", recall=True)
    limit = lm.engine.bounds.longest
    gaps = []
    for tokens in tokens_of(name, texts):
        before = tokens[:, : 10 * limit]
        passage = tokens[:, 10 * limit : 11 * limit]
        cache = lm(before, logits_to_keep=1).cache
        far = losses(lm, cache, passage)
        row = cache.sequences[0]
        scored = slice(limit // 8, None)  # in the passage alone, the first tokens have no context
        restart = limit - 1 - row.position + row.num_leading + lm.engine.recaller.restarts.kept
        alone = losses(lm, None, passage), losses(model, None, passage)
        parts = scored, slice(restart, restart + AFTER)
        gaps.append([float((far - other)[part].mean()) for part in parts for other in alone])
    ratios = [f"{math.exp(statistics.fmean(x)):.3f}" for x in zip(*gaps, strict=True)]
    print(
        f"{name}, budget {budget}: {ratios[0]} times the perplexity under the limit, and "
        f"{ratios[1]} times the full cache's; just after a restart {ratios[2]} and {ratios[3]}"
    )


def memory(texts: list[str], device: str) -> None:
    model = load_model(SMOL, torch.float32).to(device)
    lm = sh_compile.transform(model, 800)
    tokens = tokens_of(SMOL, texts)[0]
    reply = {"max_new_tokens": 16, "do_sample": False, "eos_token_id": None}
    lm.generate(tokens[:, :1200], **reply)
    peak_bytes(device)
    for length in (10_000, 100_000):
        cache = lm.new_cache()
        lm.generate(tokens[:, :length], cache=cache, **reply)
        print(f"peak for a prompt of {length} tokens: {peak_bytes(device) / 1e6:.0f} MB; {cache}")


def with_history(cache: Cache, length: int) -> Cache:
    """Return a cache like this one, but with its ids and its index repeated to ``length`` tokens.

    A step costs what it would after so long a text, which would take an hour to prefill.
    """
    sequence = cache.sequences[0]
    assert sequence.index is not None
    packed = sequence.index.packed
    cache = cache.clone()
    cache.update_sequence(
        0,
        ids=TokenIds.of(np.resize(sequence.ids.array, length)),
        index=KeyIndex.of(sequence.index.spec, np.resize(packed, (length, *packed.shape[1:]))),
        skipped=sequence.skipped + length - sequence.seen,
    )
    return cache


def decode_and_search(texts: list[str], device: str) -> None:
    lm = sh_compile.transform(load_model(SMOL, torch.float32).to(device), 800, weight_bits=8)
    tokens = tokens_of(SMOL, texts)[0]
    prefilled = lm(tokens[:, :SHORT_HISTORY], logits_to_keep=1).cache
    reply = tokens[0, SHORT_HISTORY:][:DECODED].tolist()
    for length in (SHORT_HISTORY, SHORT_HISTORY, LONG_HISTORY):  # the first warms up
        cache = with_history(prefilled, length)
        start = time.perf_counter()
        lm.recall(cache, tokens[:, 1000 : 1000 + QUESTION])
        searched = time.perf_counter()
        for token in reply:
            lm.engine.decode(cache, [token])
        step_ms = 1000 * (time.perf_counter() - searched) / len(reply)
        print(f"{length} tokens: {searched - start:.2f} s to recall, {step_ms:.1f} ms a step")


@torch.no_grad()
def main() -> None:
    sections = {
        "smol": lambda texts, device: perplexity(SMOL, 800, texts, device),
        "gpt2": lambda texts, device: perplexity(GPT2, 200, texts, device),
        "memory": memory,
        "decode": decode_and_search,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    for name in args.only:
        sections[name]([paragraphs(read_text(path)) for path in args.texts], args.device)


if __name__ == "__main__":
    main()
