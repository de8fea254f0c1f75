"""How each ONNX operator bears on precision, and which of its operands can be 16-bit."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from onnxruntime.capi import onnxruntime_pybind11_state as native

from apex.onnx.graph import is_float32, op_of, subgraphs_of


def _microsoft(*names: str) -> set[str]:
    return {f"com.microsoft::{name}" for name in names}


PRODUCTS = frozenset(
    {"Attention", "Conv", "ConvTranspose", "DeformConv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
    | _microsoft("Attention", "FusedMatMul", "MultiHeadAttention")
)

# These select, copy or compare values and round nothing, so they take the type that they are given.
MOVES = frozenset(
    {
        *("ArgMax", "ArgMin", "Cast", "CenterCropPad", "Compress", "Concat", "DepthToSpace", "Dropout"),
        *("Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "IsInf", "IsNaN"),
        *("NonZero", "Pad", "Reshape", "ReverseSequence", "Shape", "Size", "Slice", "SpaceToDepth"),
        *("Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where", "ConstantOfShape"),
    }
)

RECURRENT = frozenset({"GRU", "LSTM", "RNN"})
SHAPE_READERS = frozenset({"Shape", "Size"})

NORMS = frozenset(
    {
        *("GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization"),
        *("MeanVarianceNormalization", "RMSNormalization"),
        *_microsoft("EmbedLayerNormalization", "SkipLayerNormalization"),
    }
)

# Of the other domains, only these are known well enough to compute in 16 bits.
_FOREIGN = PRODUCTS | NORMS | _microsoft("BiasGelu", "FastGelu", "Gelu", "QuickGelu")

# The size of their result does not follow the size of their input.
BOUNDED = NORMS | {"Cos", "Erf", "HardSigmoid", "Sigmoid", "Sin", "Softmax", "Tanh"}

# These add up many values, and their result grows with that number.
TOTALS = frozenset({"CumSum", "ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare"})
# These divide the sum again, but a runtime may hold it in the type of the input until then.
MEANS = frozenset({"AveragePool", "GlobalAveragePool", "ReduceMean"})
MEANS_OF_SQUARES = frozenset(
    {
        *("GlobalLpPool", "GroupNormalization", "InstanceNormalization", "LpNormalization"),
        *("LpPool", "MeanVarianceNormalization"),
    }
)
SOFTMAXES = frozenset({"LogSoftmax", "Softmax"})
STEPS = frozenset({"Ceil", "Floor", "Round"})

# A large input comes out about as large.
RECTIFIERS = frozenset(
    {"Elu", "Gelu", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Relu", "Selu", "Softplus", "Swish"}
)

# Calibration gives these no headroom worth the name, or they act on coordinates.
FRAGILE = {
    **dict.fromkeys(("Cosh", "Exp", "Pow", "Reciprocal", "Sinh", "Tan"), "magnifies its input"),
    **dict.fromkeys(("Log", "Sqrt"), "is steep near zero"),
    **dict.fromkeys(("LRN", "ReduceL2", "ReduceSumSquare"), "sums squares"),
    **dict.fromkeys(
        ("CumProd", "CumSum", "ReduceL1", "ReduceLogSum", "ReduceLogSumExp", "ReduceProd", "ReduceSum"),
        "grows with the size of its input",
    ),
    **dict.fromkeys(("AffineGrid", "GridSample", "Mod", "Range", "RoiAlign"), "works on positions"),
    **dict.fromkeys(STEPS, "jumps"),
    **dict.fromkeys(("DFT", "Det", "STFT"), "has a wide range"),
    "TopK": "ranks close scores",
}

# Inputs that are wrong after any rounding once they are large (angles, coordinates), tiny or close together.
EXACT_INPUTS = {
    **dict.fromkeys(("Ceil", "Cos", "Floor", "Log", "Round", "Sin", "TopK"), slice(0, 1)),
    "GridSample": slice(1, 2),
    "NonMaxSuppression": slice(0, 5),
}

# Inputs in which a value next to 1 or 0 matters, as in 1 / sqrt(1 - alpha).
STEEP_INPUT = {"Div": 1, "Log": 0, "Reciprocal": 0, "Sqrt": 0}

# These choose among scores, so any rounding can change the choice between two that are close.
ORDERINGS = frozenset({"NonMaxSuppression", "TopK"})
RANKINGS = ORDERINGS | {"ArgMax", "ArgMin", "Compress", "Multinomial", "NonZero"}

# Settings that ONNX allows in 16 bits, but that are not data.
_SETTINGS = {"Dropout": (1,), "Resize": (1, 2), "Upsample": (1,)}

# The attributes that give the type of a result.
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")

_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


def is_random(node: ir.Node) -> bool:
    if op_of(node) == "Dropout" and len(node.inputs) == 3 and (training := node.inputs[2]) is not None:
        return training.const_value is None or bool(training.const_value.numpy())
    return op_of(node) in _RANDOM


def is_attention(node: ir.Node) -> bool:
    return node.op_type.endswith("Attention") and op_of(node) in PRODUCTS


def takes_any_float(node: ir.Node) -> bool:
    """Such a node never needs a Cast."""
    return op_of(node) in SHAPE_READERS or (
        op_of(node) == "Cast" and node.outputs[0].dtype == ir.DataType.BOOL
    )


def is_quantized(node: ir.Node) -> bool:
    return "uantize" in node.op_type or node.op_type.startswith("QLinear") or "Integer" in node.op_type


class Slots(NamedTuple):
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def half_slots(node: ir.Node, opsets: Mapping[str, int], dtype: ir.DataType) -> Slots | None:
    """The positions that hold `dtype` in the node's 16-bit form, or None if it has no such form."""
    op = op_of(node)
    if (node.domain and op not in _FOREIGN) or subgraphs_of(node) or op in _RANDOM or op == "BitCast":
        return None
    present = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    schema = schema_of(node.domain, node.op_type, opsets.get(node.domain, 1))
    if schema is None or is_quantized(node) or not all(isinstance(v.type, ir.TensorType) for v in present):
        return None
    inputs = [index for index in _floats(node.inputs) if index not in _SETTINGS.get(op, ())]
    outputs = _floats(node.outputs)
    # Without a float input to follow, the type of a result is an attribute; only these two are retyped.
    if op not in ("Cast", "ConstantOfShape") and (
        not inputs or node.attributes.keys() & set(TYPE_ATTRIBUTES)
    ):
        return None
    # The last formal parameter stands for all of a variadic list.
    formal = [schema.inputs[min(index, len(schema.inputs) - 1)] for index in inputs]
    formal += [schema.outputs[min(index, len(schema.outputs) - 1)] for index in outputs]
    allowed = formal and all(f"tensor({dtype.name.lower()})" in parameter.types for parameter in formal)
    return Slots(tuple(inputs), tuple(outputs)) if allowed else None


def _floats(values: Sequence[ir.Value | None]) -> list[int]:
    return [index for index, value in enumerate(values) if value and value.name and is_float32(value)]


@functools.cache
def schema_of(domain: str, op_type: str, opset: int) -> Any:
    """ONNX's or else onnxruntime's definition of an operator, or None."""
    if onnx.defs.has(op_type, opset, domain):
        return onnx.defs.get_schema(op_type, opset, domain)
    schemas = (schema for schema in native.get_all_operator_schema() if schema.since_version <= opset)
    return next((schema for schema in schemas if (schema.domain, schema.name) == (domain, op_type)), None)
