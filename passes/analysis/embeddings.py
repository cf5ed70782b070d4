"""SimHashes of a model's token embeddings, by which recall tells which ids are alike.

Recall is the search for evicted text that a question calls for. A SimHash holds the signs of a
vector's random projections, so similar embeddings get hashes that differ in few bits.
"""

import numpy as np
import torch
from torch import Tensor, fx

from sh_compile.runtime.recall import BITS
from ..ir import facts, graphs
from ..ir.nodes import op, source

BLOCK = 4096  # ids that are embedded at a time
SAMPLE = 16384  # the covariance is estimated from about so many ids
SHRINKAGE = 0.1  # this share of the mean variance is added to each, so that noise is not magnified


def simhash_embeddings(gm: fx.GraphModule) -> np.ndarray:
    """Return each id's hash as packed bits, [vocabulary, BITS / 8].

    The graph's largest embedding table that the tokens index is used. Without one, all are zeros.
    """
    ids = torch.arange(facts(gm).vocab_size, device=facts(gm).device)
    from_tokens = graphs.descendants(gm, [graphs.placeholder(gm, "tokens")])
    lookups = (n for n in gm.graph.nodes if op(n) == "embedding" and n.args[1] in from_tokens)
    lookup = max(lookups, key=lambda n: source(n).meta["val"].numel(), default=None)
    if lookup is None:
        return np.zeros((len(ids), BITS // 8), np.uint8)

    def directions(some: Tensor) -> Tensor:
        vectors = graphs.compute(gm, lookup, some[None]).reshape(len(some), -1)
        return torch.nn.functional.normalize(vectors.cpu().float(), dim=1)

    sample = directions(ids[:: 1 + len(ids) // SAMPLE])
    centre = sample.mean(0)
    projection = _whitening(sample)
    signs = [(directions(some) - centre) @ projection > 0 for some in ids.split(BLOCK)]
    return np.packbits(torch.cat(signs).numpy(), axis=1)


def _whitening(sample: Tensor) -> Tensor:
    """Return a random projection [width, BITS], after which no direction stands out.

    Otherwise a few directions, such as that of frequency, make all common tokens alike.
    """
    variances, axes = torch.linalg.eigh(torch.atleast_2d(sample.T.cov()).double())
    scales = (variances + SHRINKAGE * variances.mean() + 1e-12).rsqrt()
    random = np.random.default_rng(0).standard_normal((len(axes), BITS))
    return (axes * scales @ (axes.T @ torch.from_numpy(random))).float()
