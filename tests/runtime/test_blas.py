"""A search leaves numpy's own threads asleep, and gives them back afterwards."""

import numpy as np
import pytest
import torch
from threadpoolctl import ThreadpoolController

from sh_compile.runtime.key_index import KeyIndex
from sh_compile.runtime.recall.blas import without_blas_threads
from sh_compile.runtime.recall.search import Search
from .test_recall import GREEDY
from .test_retrieval_heads import QUESTION, TEXT, model
from .test_search import EXACT, filler


@pytest.fixture
def threads():
    """Give numpy's pool two threads, and return a function that counts them."""
    numpy_pools = [
        pool["filepath"]
        for pool in ThreadpoolController().select(threading_layer="pthreads").info()
        if "numpy" in pool["filepath"]
    ]
    if not numpy_pools:
        pytest.skip("this numpy has no threads of its own")
    pool = ThreadpoolController().select(filepath=numpy_pools)
    with pool.limit(limits=2):
        yield lambda: pool.info()[0]["num_threads"]


def counts_during(owner, name, threads, monkeypatch):
    counts = []
    function = getattr(owner, name)

    def counting(*arguments):
        counts.append(threads())
        return function(*arguments)

    monkeypatch.setattr(owner, name, counting)
    return counts


def test_the_index_is_searched_on_one_thread(threads, monkeypatch):
    counts = counts_during(KeyIndex, "scores", threads, monkeypatch)
    model().generate(torch.cat([TEXT, QUESTION])[None], max_new_tokens=4, **GREEDY)
    assert set(counts) == {1}
    assert threads() == 2


def test_the_ids_are_searched_on_one_thread(threads, monkeypatch):
    counts = counts_during(np, "convolve", threads, monkeypatch)
    Search(filler(500), filler(16, seed=1), 16, EXACT)
    assert counts == [1]
    assert threads() == 2


def test_the_last_of_two_overlapping_searches_gives_the_threads_back(threads):
    first, second = without_blas_threads(), without_blas_threads()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert threads() == 1
    second.__exit__(None, None, None)
    assert threads() == 2
