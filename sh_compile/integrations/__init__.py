"""An engine as a transformers model: its forward pass, ``generate``, and loading from the hub."""
