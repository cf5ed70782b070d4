import gc


def collect_seldom():
    """Tracing makes objects by the million, and each full collection would visit all of torch."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)
