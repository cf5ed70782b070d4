"""What the frontend must know of transformers: its calling conventions, caches and helpers."""
