"""The torch back end: the step graph, block by block through ``torch.compile``."""
