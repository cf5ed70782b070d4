"""What it means for a model to work: the checks that the zoo tests and the sweep share."""

import torch

from sh_compile.testing import assert_parity

MAX_KL = 0.002
INPUTS_QUANTIZED = 0.01  # the KL of a random model whose products round their inputs to 8 bits


def random_ids(*shape, seed=0, vocab=50):
    """Ids from 3 up, which leaves out those that tiny configs use for padding and the end."""
    return torch.randint(3, vocab, shape, generator=torch.Generator().manual_seed(seed))


def mean_kl(actual, expected):
    q = actual.double().log_softmax(-1)
    p = expected.double().log_softmax(-1)
    return float((p.exp() * torch.where(p.isfinite(), p - q, 0)).sum(-1).mean())


def assert_close(actual, expected, tolerance=1e-4):
    """Within a share of the logit scale."""
    assert actual.shape == expected.shape
    scale = float(expected.abs().max())
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)


@torch.no_grad()
def assert_rows_independent(lm, length):
    """A batch padded left and right, fed in two calls and then decoded, against solo runs."""
    tokens = random_ids(3, length)
    columns = torch.arange(length)
    mask = torch.stack([columns >= 0, columns >= length // 3, columns < length - length // 5])
    cache = lm.new_cache(3)
    cuts = [length // 2 + 1, length - 3, length - 2, length - 1]
    calls = zip(tokens.tensor_split(cuts, 1), mask.tensor_split(cuts, 1), strict=True)
    batched = torch.cat([lm(*call, cache=cache).logits for call in calls], 1)
    assert not batched.isnan().any()
    for row in range(3):
        solo = lm(tokens[row, mask[row]][None]).logits[0]
        kl = mean_kl(batched[row, mask[row]], solo)
        assert kl <= MAX_KL, f"row {row} depends on its batch: KL {kl:.2g}"
    return batched[mask]


def assert_works(model, lm, budget):
    """Exact up to the budget, and independent of padding and neighbours to four times that."""
    assert_parity(model, lm, random_ids(2, budget))
    return assert_rows_independent(lm, 4 * budget)


@torch.no_grad()
def assert_recalls(lm):
    """Past the limit, a rare token brings its span back, and crop undoes that. Returns logits."""
    tokens = random_ids(1, min(2 * (lm.engine.bounds.longest or 100), 600), vocab=20)
    tokens[0, 40:43] = tokens[0, -3:] = torch.arange(30, 33)
    cache = lm(tokens[:, :-3], logits_to_keep=1).cache
    lm.recall(cache, tokens[:, -3:])
    logits = lm(tokens[:, -3:], cache=cache).logits
    assert logits.isfinite().all()
    assert not lm.engine.budgets or any(a <= 41 < b for a, b in cache.recalled[0])
    cache.crop(-3)
    fresh = lm(tokens, logits_to_keep=3).logits
    assert mean_kl(lm(tokens[:, -3:], cache=cache).logits, fresh) <= MAX_KL
    return logits
