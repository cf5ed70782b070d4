"""Texts of readable words, each of which is one token, for recall's searches."""

import numpy as np

from sh_compile.runtime.recall.punctuation import Punctuation

MESSAGE_END = "<end>"


class Words:
    """A text that is split at its spaces."""

    def __init__(self, text):
        self.words = np.array(text.split())
        self.vocabulary, self.ids = np.unique(self.words, return_inverse=True)
        self.punctuation = Punctuation.of(self.vocabulary, len(self.vocabulary))
        self.message_ends = tuple(np.flatnonzero(self.vocabulary == MESSAGE_END))

    def at(self, selection):
        return " ".join(self.words[selection])


def filler(name, sentences=20):
    """Return sentences of six tokens, whose words no other filler has."""
    return " ".join(
        " ".join(f"{name}{number}{letter}" for letter in "abcde") + " ."
        for number in range(sentences)
    )
