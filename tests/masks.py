"""Sound ways to make, keep and apply a mask, as public decoders have them."""

import math

import torch
import torch.nn.functional as F

from .forms import SLOPES, with_attention, with_mixer
from .plain import HEAD, POSITIONS, Attention, Decoder, distances


def future(length):
    return torch.full((length, length), -math.inf).triu(1)


def alibi(length):
    return future(length) - SLOPES[:, None, None] * distances(torch.empty(length, 1)).abs()


def added_to_the_last_keys(q, k, v):
    scores = q @ k.mT / 4
    scores[:, :, :, -q.shape[2] :] += future(q.shape[2])
    return scores.softmax(-1) @ v


def added_to_the_first_keys(q, k, v):
    count = q.shape[2]
    scores = q @ k.mT / 4
    scores[..., :count, :count].add_(future(count))
    return scores.softmax(-1) @ v


def assigned_under_a_mask(q, k, v):
    scores = q @ k.mT / 4
    scores[:, :, distances(q) < 0] = -math.inf
    return scores.softmax(-1) @ v


def with_a_column_opened_in_place(q, k, v):
    shown = distances(q) < 20
    shown[:, 0] = True
    return F.scaled_dot_product_attention(q, k, v, shown & (distances(q) >= 0))


class CutFromItsEnd(Attention):
    def __init__(self, make):
        super().__init__()
        self.register_buffer("mask", make(POSITIONS))

    def attend(self, q, k, v):
        count = q.shape[2]
        return (q @ k.mT + self.mask[..., -count:, -count:]).softmax(-1) @ v


class KeptForItsLength(Attention):
    mask = None

    def attend(self, q, k, v):
        if self.mask is None or len(self.mask) != q.shape[2]:
            self.mask = future(q.shape[2])
        return F.scaled_dot_product_attention(q, k, v, self.mask)


class Regrown(Attention):
    """``size(tokens, old size)`` is the size of the new buffer."""

    def __init__(self, make=future, size=lambda tokens, old: tokens):
        super().__init__()
        self.make = make
        self.size = size
        self.register_buffer("mask", make(0), persistent=False)

    def attend(self, q, k, v):
        count = q.shape[2]
        if self.mask.shape[-1] < count:
            mask = self.make(self.size(count, self.mask.shape[-1]))
            self.register_buffer("mask", mask, persistent=False)
        return F.scaled_dot_product_attention(q, k, v, self.mask[..., :count, :count])


class RegrownAngles(Attention):
    """It keeps its table in a dictionary, and its length in a number."""

    def __init__(self):
        super().__init__()
        self.kept = {}
        self.length = 0

    def angles(self, count):
        return torch.arange(count)[:, None] * torch.linspace(0.05, 0.9, HEAD)

    def attend(self, q, k, v):
        if (count := q.shape[2]) > self.length:
            self.length = count
            self.kept["cos"] = self.angles(count).cos()
        cos = self.kept["cos"][:count]
        return super().attend(q * cos, k * cos, v)


class TakesAMask(Decoder):
    """``has_padding(mask)`` decides whether it does something that no cache could."""

    def __init__(self, has_padding):
        super().__init__(layers=1, learned=False)
        self.has_padding = has_padding

    def forward(self, tokens, attention_mask):
        return super().forward(tokens.flip(1) if self.has_padding(attention_mask) else tokens)


def after_a_call(build, length):
    def called():
        model = build()
        model(torch.zeros(1, length, dtype=torch.int64))
        return model

    return called


def unlimited(mixer):
    return lambda: Decoder(mixer, layers=1, learned=False)


def doubling():
    return Regrown(size=lambda tokens, old: max(tokens, 2 * old))


MASKS = {
    "added to the last keys": with_attention(added_to_the_last_keys),
    "added to the first keys": with_attention(added_to_the_first_keys),
    "assigned under a mask": with_attention(assigned_under_a_mask),
    "a column opened in place": with_attention(with_a_column_opened_in_place),
    "a mask cut from its end": with_mixer(lambda: CutFromItsEnd(future)),
    "a bias cut from its end": with_mixer(lambda: CutFromItsEnd(alibi)),
    "made on first use": unlimited(KeptForItsLength),
    "kept from an earlier call": after_a_call(unlimited(KeptForItsLength), 35),
    "kept from a call of the example's length": after_a_call(unlimited(KeptForItsLength), 13),
    "a buffer that is not grown yet": unlimited(Regrown),
    "a regrown mask": after_a_call(unlimited(Regrown), 35),
    "a regrown bias": after_a_call(unlimited(lambda: Regrown(alibi)), 35),
    "a mask that doubles": after_a_call(unlimited(doubling), 35),
    "regrown angles": after_a_call(unlimited(RegrownAngles), 35),
    "0 in mask": lambda: TakesAMask(lambda mask: 0.0 in mask or not mask.bool().all()),
    "any of the mask": lambda: TakesAMask(lambda mask: (1 - mask[:, None].float()).any().item()),
    "the mask's sum": lambda: TakesAMask(lambda mask: mask.sum() != mask.numel()),
    "the mask's lengths": lambda: TakesAMask(lambda m: m.sum(-1).min().item() < m.shape[1]),
}
