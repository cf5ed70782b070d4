"""Everything that knows about transformers."""
