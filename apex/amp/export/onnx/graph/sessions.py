"""onnxruntime sessions that run exactly the nodes that they are given."""

import onnx
import onnxruntime

_MISSING_KERNEL = ("NOT_IMPLEMENTED", "is not a registered function/op", "No Op registered")


def plain_session(model: onnx.ModelProto, *, threaded: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    # Dozens of sessions are alive at once: they must not each keep memory and spinning threads.
    options.enable_cpu_mem_arena = False
    options.intra_op_num_threads = 0 if threaded else 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def lacks_kernel(error: Exception) -> bool:
    return any(sign in str(error) for sign in _MISSING_KERNEL)
