"""The search, against texts in which the right span is known."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import sh_compile
from sh_compile.runtime import SimHashTable
from sh_compile.runtime.recall import BITS
from sh_compile.runtime.recall.search import Search
from .. import zoo

EXACT = SimHashTable(np.zeros((1000, BITS // 8), np.uint8))


def filler(length, seed=0):
    return np.random.default_rng(seed).zipf(1.5, length).clip(0, 199)


@given(st.integers(200, 50_000), st.floats(0, 1), st.sampled_from([16, 42, 64]))
def test_rare_tokens_are_found_anywhere_with_what_follows_them(length, depth, span):
    text = filler(length)
    at = int(depth * (length - 8))
    text[at : at + 4] = query = np.arange(500, 504)
    starts = Search(text, np.append(filler(40, 1), query), span, EXACT).best(3)
    assert starts[0] <= at and at + 8 <= starts[0] + span
    assert all(0 <= start <= length - span for start in starts)
    assert all(np.diff(sorted(starts)) >= span)


@given(st.permutations(range(8)))
def test_one_token_tells_look_alikes_apart(order):
    text = filler(4000)
    for place, key in enumerate(order):
        text[400 * place + 100 :][:6] = [500, 501, 502, 600 + key, 503, 504]
    (start,) = Search(text, np.array([500, 501, 502, 603, 503]), 64, EXACT).best(1)
    assert 603 in text[start : start + 64]


def test_a_query_that_matches_nothing_finds_nothing():
    assert Search(filler(500), np.array([700, 701]), 16, EXACT).best(2) == []


def test_the_models_embeddings_find_what_shares_no_token_with_the_query():
    model = zoo.build("llama")
    table = model.get_input_embeddings().weight
    table += 3  # what all have in common makes none alike
    table[250] = table[240] + 0.05 * torch.randn(64)
    simhash = sh_compile.transform(
        model, 40, backend="eager", recall=True
    ).engine.recaller.retriever.simhash
    text = filler(2000)
    text[777] = 240
    (start,) = Search(text, np.array([250]), 16, simhash).best(1)
    assert start <= 777 < start + 16
