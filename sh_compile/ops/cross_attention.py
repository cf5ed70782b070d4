"""Cross-attention to the encoder KV of an encoder-decoder, of which nothing is evicted."""

from torch import Tensor

from .attention import precise

EXAMPLE_SOURCE = "example_source"  # the buffer that stands for the encoder's output in capture


def cross_attention(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float
) -> Tensor:
    """Attend from B rows' queries [N, H * G, D] to their encoder keys and values [B, H, S, D].

    ``bias`` [B, S] hides the encoder's padding. ``attention.py`` explains the letters for sizes.
    """
    rows, heads, _, width = keys.shape
    group = query.shape[1] // heads
    q = query.reshape(rows, -1, heads, group, width).permute(0, 2, 3, 1, 4).flatten(2, 3)
    scores = (q @ keys.mT).to(precise(q.dtype)) * scale
    scores = scores if bias is None else scores + bias[:, None, None]
    output = scores.softmax(-1).to(values.dtype) @ values
    return output.unflatten(2, (group, -1)).permute(0, 3, 1, 2, 4).flatten(0, 1).flatten(1, 2)
