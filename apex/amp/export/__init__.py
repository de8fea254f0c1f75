"""Export: `export_mode` for every tracer, and `export_onnx` for a small, verified file."""
