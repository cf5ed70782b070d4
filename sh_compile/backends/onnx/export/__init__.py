"""From a rewritten graph to a verified folder of standard ONNX."""
