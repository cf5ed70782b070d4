"""What a call of a transformed model returns, and its loss."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ..ops.attention import precise
from ..runtime import Bounds, Cache

IGNORED_LABEL = -100  # as in torch and transformers


@dataclass
class Output(ModelOutput):
    """Like transformers' ``CausalLMOutputWithPast``. The cache goes by both of its names."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: Cache | None = None
    hidden_states: tuple[Tensor | None, ...] | None = None

    @property
    def past_key_values(self) -> Cache | None:
        return self.cache

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__("cache" if key == "past_key_values" else key)

    def get(self, key: str, default: Any = None) -> Any:
        return super().get("cache" if key == "past_key_values" else key, default)


class NoGradient(torch.autograd.Function):
    """Makes a backward pass through the logits an error, where it would silently skip them."""

    @staticmethod
    def forward(context: Any, logits: Tensor, weight: Tensor) -> Tensor:
        context.mark_dirty(logits)
        return logits

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "gradients are not supported: a fixed-budget cache is overwritten as it goes. "
            "Train the original model."
        )


def shift_labels(labels: object, mask: Tensor, vocab_size: int) -> Tensor:
    """Give each real token the label of its row's next real token, skipping over padding."""
    if not isinstance(labels, Tensor) or labels.shape != mask.shape or labels.is_floating_point():
        raise ValueError(f"labels must be a tensor of integers of shape {list(mask.shape)}")
    targets = torch.full(mask.shape, IGNORED_LABEL, device="cpu")
    for target, row, is_real in zip(targets, labels.cpu().long(), mask, strict=True):
        columns = is_real.nonzero()[:, 0]
        target[columns[:-1]] = row[columns[1:]]
    Bounds(vocab_size).check_ids(targets[targets != IGNORED_LABEL].numpy())
    return targets


def mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross entropy of logits [batch, tokens, vocabulary], in float32 at least."""
    flat = logits.flatten(0, 1).to(precise(logits.dtype))
    return torch.nn.functional.cross_entropy(flat, targets.flatten().to(flat.device))
