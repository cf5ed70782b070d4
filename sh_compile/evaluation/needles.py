"""A teacher-forced needle-in-a-haystack test, which gives ``sh-compile eval`` its column "facts".

Two made-up facts (the needles) are inserted early in a passage (the haystack), and stated again at
its end. Perplexity hardly changes when a cache loses such a fact, so it is measured apart.
"""

import random
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

# Made-up people and things, which no model can know.
FIRST_NAMES = (
    "Alma", "Boris", "Clara", "Dmitri", "Edith", "Felix", "Greta", "Hugo", "Irene", "Jonas",
)  # fmt: skip
SURNAMES = (
    "Ashgrove", "Brandywell", "Corrowan", "Dunmere", "Fenwright", "Halloway", "Kestrin",
    "Marlstone", "Norcliffe", "Pellworth", "Quillan", "Thornbury",
)  # fmt: skip
ROLES = ("lighthouse keeper", "harbour master", "royal astronomer", "village clockmaker")
LOCKS = ("iron vault", "north gate", "copper safe", "signal tower")

NEEDLES_PER_SAMPLE = 2


@dataclass(frozen=True)
class NeedleSample:
    """A passage that holds a name and a five-digit key, and ends by stating both again."""

    tokens: Tensor
    answers: list[slice]  # the positions of the name and the key, where they are stated again

    @property
    def logits_to_keep(self) -> int:
        """The number of final positions whose logits ``recalled`` needs."""
        return len(self.tokens) - self.answers[0].start + 1

    def recalled(self, logits: Tensor) -> list[bool]:
        """Return, for each needle, whether greedy decoding would give its whole answer.

        ``logits`` [positions, vocabulary] are those of the passage's final positions.
        """
        predicted = logits.argmax(-1).cpu()
        first = len(self.tokens) - len(predicted) + 1  # the position of the first predicted token
        return [
            torch.equal(predicted[span.start - first : span.stop - first], self.tokens[span])
            for span in self.answers
        ]


def insert_needles(haystack: Tensor, tokenizer: PreTrainedTokenizerBase, seed: int) -> NeedleSample:
    """Return a sample as long as ``haystack``, with its needles at a depth of 5% to 40%."""
    # Published figures rest on the order of the random draws.
    rng = random.Random(seed)
    length = len(haystack)

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    needles = _draw_needles(rng)
    ending = list[int]()
    answers_in_ending = []
    for prefix, answer in needles:
        start = len(ending) + len(encode(f"\n{prefix}"))
        stop = len(ending) + len(encode(f"\n{prefix}{answer}"))
        answers_in_ending.append((start, stop))
        ending += encode(f"\n{prefix}{answer}.")

    # The later needle goes in first, so that the earlier position stays valid.
    tokens = haystack.tolist()
    positions = [rng.randint(length // 20, length * 2 // 5) for _ in needles]
    positions.sort(reverse=True)
    shuffled = rng.sample(needles, len(needles))
    for position, (prefix, answer) in zip(positions, shuffled, strict=True):
        tokens[position:position] = encode(f"\n{prefix}{answer}.\n")

    num_inserted = len(tokens) - length
    ending_at = length - len(ending)
    if ending_at < positions[0] + num_inserted:
        raise ValueError(f"passages of {length} tokens are too short to plant facts in")
    answers = [slice(ending_at + start, ending_at + stop) for start, stop in answers_in_ending]
    return NeedleSample(torch.tensor(tokens[:ending_at] + ending), answers)


def _draw_needles(rng: random.Random) -> list[tuple[str, str]]:
    """Return a name and a key in random order, each as (the sentence up to it, the answer)."""
    role = rng.choice(ROLES)
    name = f"{rng.choice(FIRST_NAMES)} {rng.choice(SURNAMES)}"
    lock = rng.choice(LOCKS)
    key = rng.randrange(10_000, 100_000)
    needles = [
        (f"The name of the {role} is", f" {name}"),
        (f"The secret key of the {lock} is", f" {key}"),
    ]
    rng.shuffle(needles)
    return needles
