"""From an understood graph to one rank's part of it."""
