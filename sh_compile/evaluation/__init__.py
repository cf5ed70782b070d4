"""Measures what eviction costs on a given model and text, and calibrates budgets that cost less.

``quality`` compares next-token distributions with the original model's. ``documents``, ``squad``
and ``answers`` pose long-context tasks and score the replies. ``calibration`` makes a budget plan,
and ``retention`` shows what a policy keeps.
"""
