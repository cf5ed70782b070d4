"""From a captured graph to the canonical one: its attention in one form, the rest proved local."""
