"""Drives a back end: the schedule, caches and their rows, and the step loop. No torch."""

from .backend import Array, BindingMemo, Device, Job, State
from .cache import Cache, Weights, hash_tokens
from .engine import Bounds, Engine
