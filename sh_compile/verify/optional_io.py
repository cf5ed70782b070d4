"""Check the embeddings step against a transformers model that is given more than ids.

The *embeddings step* is the variant of the rewritten graph that also takes input embeddings,
offsets of the rotary positions or an encoder's keys and values, and gives hidden states.
``OptionalIO`` says which of those a model has, and their sizes.
"""

from typing import Any

import torch
from torch import Tensor, fx

from ..errors import UnsupportedModelError
from ..frontend.decoder import Decoder
from ..frontend.hf.seq2seq import Seq2SeqEncoder, call_decoder, example_source
from ..frontend.patches import quietly
from ..layout import OptionalInputs, OptionalIO
from ..ops.cross_attention import cross_attention
from ..passes import facts, find, find_cuts, pipeline, whole_sequence
from ..runtime import Device, EncoderKVBatch
from .numerics import verify_numerics

LENGTH = 6  # of the decoder's input, in tokens
ENCODER_LENGTHS = 9, 5  # of the two rows' encoder outputs, so that the second is padded
OFFSETS_BELOW = 9  # each rotary position is moved by a random number below this


@torch.no_grad()
def verified_optional_io(step: fx.GraphModule, original: Decoder, dtype: torch.dtype) -> OptionalIO:
    """Return those optional inputs and outputs that give the original's results.

    One that fails is left out, and the model is not refused, since it still works on ids.
    """
    try:
        if (optional_io := find_cuts(step).optional_io) == OptionalIO():
            return optional_io
        with quietly():
            ours, expected = _both(step, original.model, optional_io)
    except Exception:
        return OptionalIO()
    logits, hidden = ours.tensor_split([ours.shape[1] - optional_io.hidden], 1)
    # `_both` leaves out the first token's results, which shows that the choice of tokens works.
    if verify_numerics(logits, expected.logits[0, 1:], dtype):
        return OptionalIO()
    last = expected.hidden_states[-1][0, 1:] if expected.get("hidden_states") else hidden[:0]
    is_last = last.shape == hidden.shape and not verify_numerics(hidden, last, dtype)
    return optional_io if is_last else optional_io._replace(hidden=0)


@torch.no_grad()
def verified_sources(
    step: fx.GraphModule, original: Decoder, dtype: torch.dtype, device: Device
) -> OptionalIO:
    """Check an encoder-decoder on two encoder outputs of unequal lengths, or refuse it."""
    found = facts(step)
    model = original.model
    ids = torch.randint(found.vocab_size, (2, LENGTH), generator=torch.Generator().manual_seed(2))
    ids = ids.to(found.device)
    encoded = example_source(model, rows=2, tokens=max(ENCODER_LENGTHS))
    is_real = torch.arange(max(ENCODER_LENGTHS)) < torch.tensor(ENCODER_LENGTHS)[:, None]
    padded = is_real.long().to(found.device)
    mask = padded if model.main_input_name == "input_ids" else None
    with quietly():
        expected = call_decoder(model, ids, encoded, attention_mask=mask).logits.flatten(0, 1)
        sources = tuple(Seq2SeqEncoder(model).sources(encoded, mask))
    optional_io = OptionalIO(sources=tuple((x.shape[0], x.shape[2]) for x in sources[0].arrays))
    # Each cross-attention has one array of keys and one of values.
    if len(optional_io.sources) != 2 * len(find(step, cross_attention)):
        raise UnsupportedModelError(
            found.model, "forward", "it caches other keys than it attends to"
        )
    embeddings_step = pipeline.widen(step, optional_io)
    stacked = EncoderKVBatch.of(sources, device).arrays

    def logits(row: int) -> Tensor:
        inputs = whole_sequence(step, ids[row], torch.arange(LENGTH))
        optional = OptionalInputs(None, None, source=[x[row, None] for x in stacked])
        return embeddings_step(*inputs, *optional.flat())[0]

    ours = torch.cat([logits(0), logits(1)])
    if difference := verify_numerics(ours, expected, dtype):
        raise UnsupportedModelError(found.model, "cross-attention", difference)
    return optional_io


def _both(step: fx.GraphModule, model: Any, optional_io: OptionalIO) -> tuple[Tensor, Any]:
    """Return the embeddings step's result and the model's, on the same embeddings and offsets."""
    found = facts(step)
    seeded = torch.Generator().manual_seed(2)
    ids, other = torch.randint(found.vocab_size, (2, LENGTH), generator=seeded).to(found.device)
    offsets = torch.randint(OFFSETS_BELOW, (LENGTH, optional_io.axes), generator=seeded).to(
        found.device
    )
    at = torch.arange(LENGTH, device=found.device)
    given: dict[str, Any] = {"input_ids": ids[None]}
    vectors = torch.zeros(1, optional_io.width, device=found.device)
    if optional_io.width:
        embed = model.get_input_embeddings()
        vectors = (embed(ids[None]) + embed(other[None]))[0] / 2  # the embedding of no token
        ids = -1 - at  # the id -1 - i stands for row i of `vectors`
        given = {"inputs_embeds": vectors[None]}
    if optional_io.axes:
        given["position_ids"] = (at + offsets.T)[:, None]
    settings = {"use_cache": False, "return_dict": True, "output_hidden_states": True}
    expected = model(**given, attention_mask=torch.ones_like(at)[None], **settings)
    embeddings_step = pipeline.widen(step, optional_io)
    return embeddings_step(*whole_sequence(step, ids, at[1:]), vectors, offsets)[0], expected
