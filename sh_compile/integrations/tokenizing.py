"""Turning a long text into tokens, in little memory."""

from collections.abc import Iterator
from typing import Any

PIECE, OVERLAP = 2**17, 2**10  # characters


def encode_in_pieces(tokenizer: Any, text: str, special: bool = True) -> Iterator[list[int]]:
    """The tokens of ``tokenizer.encode(text)``, which needs a hundred bytes for each character.

    Windows overlap, and each takes over at a token far from its own ends and from the other's.
    """
    if len(text) <= PIECE or not tokenizer.is_fast:
        yield tokenizer.encode(text, add_special_tokens=special, verbose=False)
        return
    around = tokenizer("a", add_special_tokens=special, return_special_tokens_mask=True)
    is_added, done = around["special_tokens_mask"], 0
    yield around["input_ids"][: is_added.index(0)]
    while done < len(text):
        start, end = max(done - OVERLAP, 0), done + PIECE
        window = tokenizer(
            text[start : end + OVERLAP],
            add_special_tokens=False, return_offsets_mapping=True, verbose=False,
        )  # fmt: skip
        ends = [start + stop for _, stop in window["offset_mapping"]]
        yield [t for t, stop in zip(window["input_ids"], ends, strict=True) if done < stop <= end]
        done = end
    yield around["input_ids"][len(is_added) - is_added[::-1].index(0) :]
