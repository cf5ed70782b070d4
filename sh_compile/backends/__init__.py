"""The ways to run a rewritten graph. Each has a ``runtime.Runner``."""
