"""The metrics of eval and inspect, against sums that are worked out directly."""

import math
import statistics

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from sh_compile.evaluation import retention
from sh_compile.evaluation.needles import insert_needles
from sh_compile.evaluation.quality import Candidate, cut_passages, evaluate
from ..models import byte_tokenizer, original, program, transformed
from ..promises import mean_kl, random_ids


def test_quality_is_measured_past_the_budget():
    lm = transformed("rotary")
    passages = random_ids(3, 100)
    _, result = evaluate(program("rotary").original, [Candidate("24", "merge", lm)], passages)
    ours = lm(passages).logits[:, 24:-1]
    theirs = original("rotary")(passages)[:, 24:-1]
    losses = [F.cross_entropy(x.mT, passages[:, 25:]) for x in (ours, theirs)]
    kls = list(map(mean_kl, ours, theirs))
    agreement = float((ours.argmax(2) == theirs.argmax(2)).double().mean())
    assert result.perplexity_ratio.mean == pytest.approx(math.exp(losses[0] - losses[1]), rel=1e-4)
    assert result.kl.mean == pytest.approx(statistics.fmean(kls), rel=1e-3)
    assert result.kl.error == pytest.approx(statistics.stdev(kls) / 3**0.5, rel=1e-2)
    assert result.top1.mean == pytest.approx(agreement)
    assert result.cache_bytes == lm(passages[:1]).cache.nbytes  # with its token ids


@given(st.integers(0, 1000))
def test_a_needle_stands_early_and_counts_only_if_recalled_whole(seed):
    tokenizer = byte_tokenizer()
    sample = insert_needles(torch.tensor(tokenizer.encode("x" * 600)), tokenizer, seed)
    answers = [tokenizer.decode(sample.tokens[span]) for span in sample.answers]
    assert len(sample.tokens) == 600
    assert sorted(answer.strip().isdigit() for answer in answers) == [
        False,
        True,
    ]
    assert all(answer in tokenizer.decode(sample.tokens[:380]) for answer in answers)

    oracle = F.one_hot(sample.tokens.roll(-1), 257).float()
    assert sample.recalled(oracle[-sample.logits_to_keep :]) == [True, True]
    oracle[sample.answers[1].stop - 2] = 0
    assert sample.recalled(oracle[-sample.logits_to_keep :]) == [True, False]


def test_passages_do_not_overlap():
    tokenizer = byte_tokenizer()
    passages = cut_passages(tokenizer, "abcdefghij", 3, 5)
    assert tokenizer.batch_decode(passages) == ["abc", "def", "hij"]
    with pytest.raises(ValueError, match="has 10 tokens, but a passage needs 11"):
        cut_passages(tokenizer, "abcdefghij", 11, 1)


def test_the_persistence_ratio_is_the_papers():
    model = original("rotary")
    tokens = random_ids(40)
    q, k, _ = model.blocks[0].mixer.project(model.blocks[0].norm(model.embed(tokens[None])))
    both = late = 0
    for head in range(4):
        pivotal = [set(), set()]
        for t in range(40):
            p = (k[0, head // 2, : t + 1] @ q[0, head, t] / 8**0.5).softmax(0)
            pivotal[t >= 20] |= {j for j in range(min(t + 1, 20)) if p[j] > 1 / (t + 1)}
        both += len(pivotal[0] & pivotal[1])
        late += len(pivotal[1])
    assert retention.persistence(program("rotary"), tokens)[0].ratio == pytest.approx(both / late)


def test_kept_over_time_shows_the_sinks_and_the_window():
    kept = retention.kept_over_time(transformed("rotary", policy="window"), random_ids(60))
    assert kept[1, -1].nonzero().flatten().tolist() == [0, 1, 2, 3, *range(40, 60)]
