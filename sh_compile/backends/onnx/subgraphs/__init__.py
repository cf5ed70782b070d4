"""An encoder's modules as ONNX *subgraphs*: files beside the decoder's graph.

The model's own code in transformers still runs the encoder, and calls the subgraphs in their place.
"""
