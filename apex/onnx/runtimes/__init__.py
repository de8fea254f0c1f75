"""What runs a graph: the emulator, and onnxruntime's providers."""
