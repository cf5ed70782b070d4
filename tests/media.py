"""Images and audio for a model of ``tiny``, found by trying what processors might give."""

import contextlib
import functools
import inspect
import itertools
import math

import torch

from .promises import random_ids
from .tiny import PATCH, SIDE

# How many tokens may stand for one image or audio clip.
COUNTS = 16, 4, 1, 17, 32, 36, 64, 25, 50, 12, 13, 375, 750, 2, 3, 8, 10, 20, 145
TEXT = 12  # tokens around them
AUDIO_MASKS = "input_features_mask", "feature_attention_mask"
MARKS = "token_id", "token_index", "patch_id"
MARKED = (
    "mm_token_type_ids",
    "moe_mm_token_type_ids",
    "token_type_ids",
    "image_embeds_position_mask",
)
NOT_FROM_ITS_PROCESSOR = {"llava_onevision1_5": {"mm_token_type_ids"}}


def candidates(config):
    """What a processor might give for two rows. Each model takes few of these."""
    randn = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    ones = functools.partial(torch.ones, dtype=torch.int64)
    if (audio := getattr(config, "audio_config", None)) and not hasattr(config, "vision_config"):
        bins = getattr(audio, "num_mel_bins", 128)
        for frames in (100, 2 * getattr(audio, "max_source_positions", 100)):
            masks = dict.fromkeys(AUDIO_MASKS, ones(2, frames))
            yield "audio", {"input_features": randn(2, bins, frames), **masks}
    patches = SIDE // PATCH
    image = (3, SIDE, SIDE)
    patch = (3, PATCH, PATCH)
    count = patches**2
    places = torch.cartesian_prod(*[torch.arange(patches)] * 2).repeat(2, 1, 1)
    beside = {
        "image_grid_thw": torch.tensor([[1, patches, patches]] * 2),
        **dict.fromkeys(["spatial_shapes", "target_sizes", "image_grid_hw"], patches * ones(2, 2)),
        **dict.fromkeys(["image_merge_sizes", "image_num_crops"], ones(2)),
        **dict.fromkeys(["aspect_ratio_ids", "qformer_input_ids"], ones(2, 1)),
        "aspect_ratio_mask": ones(2, 1, 4),
        "image_position_ids": places,
        "image_grids": torch.tensor([[2, 2, 0, 0]] * 2),
        "image_token_pooling": torch.arange(count).view(4, 4).repeat(2, 1),
        "high_res_pixel_values": randn(2, *image),
        "flattened_patches": torch.cat([places + 1, randn(2, count, 64)], 2),
    }
    flat = math.prod(patch)
    for shape in [
        (2, *image),
        (2, 1, *image),
        (2, 2, *image),
        (1, 3, PATCH, 2 * count * PATCH),
        (2 * count, *patch),
        (2 * count, flat),
        (2 * count, 2 * flat),
        (2, count, flat),
        (2, 1, 4, *image),
    ]:
        given = {"pixel_values": randn(shape), **beside}
        yield "image", given
        yield "image", given | {"image_sizes": SIDE * ones(2, 2)}
        yield "image", given | {"pixel_attention_mask": ones(shape[:2]).bool()}
        yield "image", given | {"image_position_ids": places[..., [0, 0, 1]]}


def prompt(config, kind, count):
    """Two rows, the second padded, in which ``count`` tokens stand for an image or audio."""

    def special(*names):
        return next((x for name in names if (x := getattr(config, name, None)) is not None), None)

    ids = random_ids(2, count + TEXT)
    marked = torch.zeros_like(ids)
    marked[:, 5 : 5 + count] = 1
    for places, token in [
        (marked == 1, special(*(f"{x}_{end}" for x in (kind, "video") for end in MARKS))),
        ((..., 4), special(f"{kind}_start_token_id", "vision_start_token_id")),
        ((..., 5 + count), special(f"{kind}_end_token_id")),
    ]:
        if token is not None:
            ids[places] = token
    mask = (torch.arange(count + TEXT) >= torch.tensor([[0], [2]])).long()
    boxes = torch.rand(*ids.shape, 4, generator=torch.Generator().manual_seed(0))
    beside = {"bbox": boxes, "image_attention_mask": mask[..., None]}
    return {"input_ids": ids, "attention_mask": mask} | beside | dict.fromkeys(MARKED, marked)


def inputs(model):
    """A padded batch with images or audio that change the model's logits, found by trying."""
    taken = set(inspect.signature(model.forward).parameters)
    taken -= NOT_FROM_ITS_PROCESSOR.get(model.config.model_type, set())
    has_encoder = model.config.is_encoder_decoder
    start = {"decoder_input_ids": random_ids(2, 3)} if has_encoder else {}
    has_text = not has_encoder or model.main_input_name == "input_ids"
    last_resort = None
    for (kind, given), count in itertools.product(candidates(model.config), COUNTS):
        own = prompt(model.config, kind, count) | given if has_text else given
        own = {name: x for name, x in own.items() if name in taken}
        if not any(x.is_floating_point() for x in own.values()):
            continue
        other = {name: x.abs() if x.is_floating_point() else x for name, x in own.items()}
        with contextlib.suppress(Exception):
            logits = model(**own, **start).logits
            if not logits.equal(model(**other, **start).logits):
                model.generate(**own, max_new_tokens=1)
                if has_encoder or logits.shape[1] == count + TEXT:
                    return own
                last_resort = last_resort or own  # the model adds tokens of its own
    return last_resort


def row_of(given, row):
    """Of two. Where the first dimension is 1, the rows lie side by side."""
    return {name: x.chunk(2, 0 if len(x) > 1 else -1)[row] for name, x in given.items()}
