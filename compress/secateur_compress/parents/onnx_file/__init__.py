"""A team's own ONNX file, which is stored and served as it is."""
