"""Facts planted early in a passage and asked for at its end. Perplexity hides their loss."""

import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Made-up people and things, which no model can know.
FIRST_NAMES = ("Alma", "Boris", "Clara", "Dmitri", "Edith", "Felix", "Greta", "Hugo", "Irene",
               "Jonas")  # fmt: skip
SURNAMES = ("Ashgrove", "Brandywell", "Corrowan", "Dunmere", "Fenwright", "Halloway", "Kestrin",
            "Marlstone", "Norcliffe", "Pellworth", "Quillan", "Thornbury")  # fmt: skip
ROLES = ("lighthouse keeper", "harbour master", "royal astronomer", "village clockmaker")
LOCKS = ("iron vault", "north gate", "copper safe", "signal tower")


@dataclass(frozen=True)
class Quiz:
    """A passage with a name and a five-digit key in it, which ends by stating both again."""

    tokens: Tensor
    answers: list[slice]  # where the name and the key stand the second time

    @property
    def tail(self) -> int:
        """How many of the last logits are needed to mark it."""
        return len(self.tokens) - self.answers[0].start + 1

    def recalled(self, logits: Tensor) -> list[bool]:
        """Whether greedy decoding would give each answer whole, from the last logits."""
        guesses = logits.argmax(-1).cpu()
        shift = len(self.tokens) - len(guesses) + 1
        return [
            torch.equal(guesses[span.start - shift : span.stop - shift], self.tokens[span])
            for span in self.answers
        ]


def plant(passage: Tensor, tokenizer: Any, seed: int) -> Quiz:
    """A quiz as long as the passage. The facts go between 5% and 40% of the way through it."""
    rng = random.Random(seed)

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    facts = [
        (
            f"The name of the {rng.choice(ROLES)} is",
            f" {rng.choice(FIRST_NAMES)} {rng.choice(SURNAMES)}",
        ),
        (f"The secret key of the {rng.choice(LOCKS)} is", f" {rng.randrange(10_000, 100_000)}"),
    ]
    rng.shuffle(facts)
    tokens = passage.tolist()
    length = len(passage)
    ending = list[int]()
    answers = []
    for cue, answer in facts:
        asked = encode(f"\n{cue}")
        answered = encode(f"\n{cue}{answer}")
        answers.append((len(ending) + len(asked), len(ending) + len(answered)))
        ending += encode(f"\n{cue}{answer}.")
    places = sorted((rng.randint(length // 20, length * 2 // 5) for _ in facts), reverse=True)
    for place, (cue, answer) in zip(places, rng.sample(facts, 2), strict=True):
        tokens[place:place] = encode(f"\n{cue}{answer}.\n")
    start = length - len(ending)
    if start < places[0] + len(tokens) - length:
        raise ValueError(f"passages of {length} tokens are too short to plant facts in")
    spans = [slice(start + a, start + b) for a, b in answers]
    return Quiz(torch.tensor(tokens[:start] + ending), spans)
