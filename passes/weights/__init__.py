"""Passes that store weights in another form, and therefore copy them."""
