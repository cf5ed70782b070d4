"""From a canonical graph to one rank's share of it."""
