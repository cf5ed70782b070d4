"""The nodes that the passes put into a graph, as pure tensor functions."""
