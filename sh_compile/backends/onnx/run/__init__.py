"""Runs an exported folder in ONNX Runtime. No torch."""
