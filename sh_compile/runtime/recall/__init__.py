"""Recall: bringing evicted text back into the cache, and reading past the position limit.

A sequence keeps its token ids, so the keys and values of any span of its text can be computed
again. A ``Retriever`` chooses the spans, and the ``Recaller`` loads them.
"""

from .choice import retriever_for
from .lexical import QUESTION
from .punctuation import Punctuation
from .recaller import Recaller
from .retriever import Retriever
from .simhash import BITS, SimHashTable
