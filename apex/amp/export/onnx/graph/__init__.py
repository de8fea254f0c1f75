"""Everything that works on the ONNX graph alone. It runs in the worker process, so it imports no torch."""
