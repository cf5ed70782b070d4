"""From the graph of one whole sequence to that of a step: a few new tokens of each row."""
