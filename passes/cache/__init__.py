"""From a step graph to one with a cache of fixed size."""
