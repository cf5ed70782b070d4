"""The graph that passes work on: how to read and edit it, and what they note on it."""

from .emitter import Emitter, before
from .meta import Origin, Sharding, facts, origin
