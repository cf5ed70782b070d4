"""The two ways to run a rewritten graph: torch.compile, and ONNX Runtime."""
