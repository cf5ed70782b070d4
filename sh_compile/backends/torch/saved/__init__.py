"""A transformed model as a folder: graphs of ATen operations, weights and native code."""
