"""A wide step against a transformers model that is given vectors and positions."""

from typing import Any

import torch
from torch import Tensor, fx

from ..frontend.decoder import Decoder, quietly
from ..layout import Ports
from ..passes import facts, find_cuts, pipeline, whole_sequence
from .numerics import verify_numerics

LENGTH = 6


@torch.no_grad()
def verified_ports(step: fx.GraphModule, original: Decoder, dtype: torch.dtype) -> Ports:
    """Those that give the original's results. A model that lacks one loses nothing else."""
    if (ports := find_cuts(step).ports) == Ports():
        return ports
    try:
        with quietly():
            ours, expected = _both(step, original.model, ports)
    except Exception:
        return Ports()
    logits, hidden = ours.tensor_split([ours.shape[1] - ports.hidden], 1)
    if verify_numerics(logits, expected.logits[0, 1:], dtype):
        return Ports()
    last = expected.hidden_states[-1][0, 1:] if expected.get("hidden_states") else hidden[:0]
    is_last = last.shape == hidden.shape and not verify_numerics(hidden, last, dtype)
    return ports if is_last else ports._replace(hidden=0)


def _both(step: fx.GraphModule, model: Any, ports: Ports) -> tuple[Tensor, Any]:
    found, seeded = facts(step), torch.Generator().manual_seed(2)
    ids, other = torch.randint(found.vocab_size, (2, LENGTH), generator=seeded).to(found.device)
    offsets = torch.randint(9, (LENGTH, ports.axes), generator=seeded).to(found.device)
    at = torch.arange(LENGTH, device=found.device)
    given: dict[str, Any] = {"input_ids": ids[None]}
    vectors = torch.zeros(1, ports.width, device=found.device)
    if ports.width:
        embed = model.get_input_embeddings()
        vectors, ids = (embed(ids[None]) + embed(other[None]))[0] / 2, -1 - at
        given = {"inputs_embeds": vectors[None]}
    if ports.axes:
        given["position_ids"] = (at + offsets.T)[:, None]
    settings = {"use_cache": False, "return_dict": True, "output_hidden_states": True}
    expected = model(**given, attention_mask=torch.ones_like(at)[None], **settings)
    wide = pipeline.widen(step, ports)
    return wide(*whole_sequence(step, ids, at[1:]), vectors, offsets)[0], expected
