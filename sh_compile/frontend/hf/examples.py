"""Example inputs for a model's encoder, as a processor might give them, for tracing and checking.

They are guessed from the model's configuration, by transformers' usual conventions.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# For each example: its number of rows, and a scale for the sizes that can vary. The first example
# is traced, and both are verified.
SIZES = (2, 2), (1, 5)
TEXT = 4  # tokens on either side of an image
TOKENS_PER_SIZE = 7  # in a text for an encoder
FIRST_ID = 3  # the ids below are often special tokens
KINDS = "mm_token_type_ids", "token_type_ids"  # inputs that mark an image's tokens


def encoder_config(model: Any) -> Any:
    return getattr(model.get_encoder(), "config", model.config)


def for_encoder(model: Any) -> Iterator[dict[str, Tensor]]:
    """Yield example inputs of an encoder-decoder's encoder."""
    config = encoder_config(model)
    name = model.main_input_name
    for rows, size in SIZES:
        if name == "input_ids":
            longest = TOKENS_PER_SIZE * size
            lengths = longest - torch.arange(rows)
            mask = (torch.arange(longest) < lengths[:, None]).long()
            ids = FIRST_ID + (_noise(*mask.shape).abs() * 4).long()  # small, for any vocabulary
            yield {name: ids, "attention_mask": mask}
        elif name == "input_features" and hasattr(config, "num_mel_bins"):
            # Whisper's convolutions halve the number of frames.
            audio = _noise(rows, config.num_mel_bins, 2 * config.max_source_positions)
            yield {name: audio, "attention_mask": torch.ones_like(audio[:, 0], dtype=torch.int64)}
        elif name == "pixel_values" and hasattr(config, "image_size"):
            yield {name: _noise(rows, 3, config.image_size, config.image_size)}


def for_multimodal(model: Any) -> Iterator[dict[str, Tensor]]:
    """Yield prompts with an image in each row, in the first form that the vision encoder takes."""
    is_grid = "image_grid_thw" in inspect.signature(model.forward).parameters
    for rows, size in SIZES:
        for images in _images(model.config.vision_config, rows, size, is_grid):
            try:
                prompt = _prompt(model, rows, images)
            except Exception:
                continue
            yield prompt
            break


@torch.no_grad()
def _prompt(model: Any, rows: int, images: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a prompt with as many tokens for each image as the vision encoder makes embeddings."""
    given = {name: x.to(model.device) for name, x in images.items()}
    features = model.get_image_features(**given, return_dict=True).pooler_output
    mark = model.config.image_token_id
    width = model.get_input_embeddings().weight.shape[1]
    count = sum(x.numel() for x in tree_leaves(features)) // width // rows
    row = [FIRST_ID] * TEXT + [mark] * count + [FIRST_ID + 1] * TEXT
    ids = torch.tensor([row] * rows, device=model.device)
    taken = inspect.signature(model.forward).parameters
    kinds = {name: (ids == mark).long() for name in KINDS if name in taken}
    return {"input_ids": ids, **given, **kinds}


def _images(config: Any, rows: int, size: int, is_grid: bool) -> Iterator[dict[str, Tensor]]:
    """Yield one image for each row, in each of the layouts that vision encoders take.

    With ``is_grid``, images are lists of patches, as in Qwen2-VL. Otherwise they have a fixed size.
    """
    if is_grid:
        merged = config.spatial_merge_size
        patch = config.patch_size
        # Frames, height and width, in patches. The last two differ, or a trace would equate them.
        grids = torch.tensor([[1, size * merged, (size + 3) * merged]] * rows)
        count = int(grids.prod(1).sum())
        frames = getattr(config, "temporal_patch_size", 1)
        for shape in ((3 * frames * patch * patch,), (3, patch, patch)):
            yield {"pixel_values": _noise(count, *shape), "image_grid_thw": grids}
    else:
        for crops in ((), (1,)):
            yield {"pixel_values": _noise(rows, *crops, 3, config.image_size, config.image_size)}


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
