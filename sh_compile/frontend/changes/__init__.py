"""Noticing that the user's model has changed since it was captured. Start at ``watch.py``."""

from .watch import ModelWatch
