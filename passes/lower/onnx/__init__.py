"""Lowering for ONNX Runtime."""
