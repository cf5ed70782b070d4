"""The ONNX back end: export of the rewritten graph, and a runner over ONNX Runtime."""

from .folder import export_folder, open_folder

__all__ = ["export_folder", "open_folder"]
