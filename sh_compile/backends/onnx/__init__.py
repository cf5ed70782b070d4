"""The ONNX back end: ``export`` writes a folder, and ``run`` drives one without torch."""
