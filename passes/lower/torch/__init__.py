"""Lowering for ``torch.compile``."""
