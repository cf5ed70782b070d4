"""What capture must know of transformers."""
