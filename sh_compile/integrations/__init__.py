"""A rewritten model as transformers sees it: ``forward``, ``generate`` and loading by name."""
