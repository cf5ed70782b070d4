"""Bringing evicted text back, going back in a text, and reading past the position limit."""

from .choices import QUESTION
from .engine import RecallEngine
from .simhash import BITS, SimHashTable
