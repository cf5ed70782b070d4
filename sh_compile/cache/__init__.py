"""Fixed-shape state: how it is laid out, held, evicted and stored."""
