"""Checks for users to run on their own models."""

import difflib
from pathlib import Path

from torch import Tensor, nn

from . import verify
from .files import PathLike, atomic_file
from .frontend.decoder import CallModel
from .frontend.hf.adapt import as_decoder
from .integrations.inputs import check_tokens
from .integrations.model import BudgetedModel
from .passes import show_graph, watch_passes

__all__ = ["assert_parity", "assert_snapshot", "watch_passes"]


def assert_parity(
    model: nn.Module,
    lm: BudgetedModel,
    input_ids: Tensor | None = None,
    *,
    tolerance: float | None = None,
    call: CallModel | None = None,
) -> float:
    """Check that ``lm`` gives the logits of ``model`` while nothing has been evicted.

    ``input_ids`` [batch, tokens] must fit the budget; by default they are random, up to 256 a row.
    They go through a padded batch, chunked prefill and decode. Returns the largest error as a share
    of the logit scale, and raises ``AssertionError`` above ``tolerance`` (1e-4 for float32).
    ``call`` is as in ``transform``.
    """
    lm.engine.watch.check_fully()
    engine = lm.engine
    if input_ids is None:
        input_ids = verify.random_tokens(engine, verify.exact_length(engine, 256))
    tokens, _ = check_tokens(input_ids, None, engine.bounds.vocab_size)
    if (exact := verify.exact_length(engine, tokens.shape[1])) < tokens.shape[1]:
        raise ValueError(
            f"input_ids has {tokens.shape[1]} tokens, but lm is exact only up to {exact}"
        )
    pairs = verify.paired_logits(engine, as_decoder(model, call), tokens)
    error = max(verify.logit_error(ours, expected, lm.dtype) for ours, expected, _ in pairs)
    tolerance = (
        verify.TOLERANCES[verify.arithmetic(lm.dtype, lm.device)]
        if tolerance is None
        else tolerance
    )
    if not error <= tolerance:
        raise AssertionError(
            f"logits differ by {error:.2g} of their scale (allowed: {tolerance:g})"
        )
    return error


def assert_snapshot(graph: BudgetedModel | str, path: PathLike, *, renew: bool = False) -> None:
    """Check that the graph of a transformed model, or any text, is what the file ``path`` holds.

    Raises ``AssertionError`` with a diff if not. ``renew`` writes the file instead.
    """
    if isinstance(graph, BudgetedModel) and graph.graph_module is not None:
        graph = show_graph(graph.graph_module)
    if not isinstance(graph, str):
        raise ValueError("assert_snapshot takes the result of sh_compile.transform(model), or text")
    if renew:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as scratch:
            scratch.write_text(f"{graph}\n", encoding="utf-8")
    if not Path(path).is_file():
        raise AssertionError(f"there is no snapshot {path}: write it with renew=True")
    kept = Path(path).read_text("utf-8-sig").strip().splitlines()
    now = graph.strip().splitlines()
    if diff := "\n".join(difflib.unified_diff(kept, now, str(path), "now", n=1, lineterm="")):
        raise AssertionError(f"the graph has changed; if it should have, give renew=True\n{diff}")
