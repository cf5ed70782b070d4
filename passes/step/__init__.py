"""From the graph of one whole sequence to that of one step over a batch."""
