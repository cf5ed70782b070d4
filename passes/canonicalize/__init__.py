"""From a captured graph to one whose attention is in one form, and which is proved local."""
