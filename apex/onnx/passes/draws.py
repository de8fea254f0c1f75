"""Put a fixed table of draws in place of each random node, so that two graphs can be compared.

A draw depends on the node's name and on its coordinates alone. So it is the same on every provider and in
every run, and it stays where it is when an axis gets longer. No file that is kept has been through this.
"""

import zlib

import numpy as np
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.graph import FLOAT, Builder, inputs_of, name_of, op_of

_TABLE_SIZE = 65_521  # a prime
_MOST_AXES = 32


def fix_draws(model: ir.Model) -> None:
    nodes = list(filter(ops.is_random, model.graph.all_nodes()))
    if not nodes:
        return
    build = Builder(model)
    for node in nodes:
        build.place = node
        random = np.random.default_rng(zlib.crc32(name_of(node).encode(errors="replace")))
        for old, new in zip(node.outputs, _results(node, build, random), strict=False):
            if old.name:
                build.replace(old, new)
        assert node.graph is not None
        node.graph.remove(node, safe=True)


def _results(node: ir.Node, build: Builder, random: np.random.Generator) -> list[ir.Value]:
    op, inputs, get = op_of(node), inputs_of(node), node.attributes
    shape = build("Shape", inputs[0]) if inputs else build.setting(get["shape"].as_ints())
    dtype = get.get_int("dtype", inputs[0].dtype if inputs else None) or FLOAT

    def drawn(table: np.ndarray, shape: ir.Value = shape) -> ir.Value:
        strides = build.constant(random.integers(1, _TABLE_SIZE, (_MOST_AXES, 1)))
        # With one more axis, since NonZero is of no use for a scalar.
        longer = build("Concat", shape, build.setting([1]), axis=0)
        places = build("NonZero", build("ConstantOfShape", longer, value=ir.tensor(np.ones(1, np.float32))))
        axes = build("Reshape", build("NonZero", build("Add", longer, build.setting(1))), build.setting([-1]))
        index = build("ReduceSum", build("Mul", places, build("Gather", strides, axes)), axes=[0], keepdims=0)
        size = build.setting(_TABLE_SIZE)
        index = build("Sub", index, build("Mul", build("Div", index, size), size))
        flat = build("Gather", build.constant(table.astype(np.float32)), index)
        return build("Reshape", flat, shape, **({"allowzero": 1} if build.opset >= 14 else {}))

    def as_float(value: ir.Value) -> ir.Value:
        return build("Cast", value, to=FLOAT)

    uniform = random.random(_TABLE_SIZE)
    if op.startswith("RandomNormal"):
        result = drawn(
            random.normal(get.get_float("mean", 0.0), abs(get.get_float("scale", 1.0)), _TABLE_SIZE)
        )
    elif op.startswith("RandomUniform"):
        result = drawn(get.get_float("low", 0.0) * (1 - uniform) + get.get_float("high", 1.0) * uniform)
    elif op == "Bernoulli":
        result = build("Less", drawn(uniform), as_float(inputs[0]))
    elif op == "Multinomial":  # the best logit after Gumbel noise
        count = build.setting([get.get_int("sample_size", 1)])
        noise = drawn(random.gumbel(size=_TABLE_SIZE), build("Concat", shape, count, axis=0))
        result = build(
            "ArgMax",
            build("Add", build("Unsqueeze", as_float(inputs[0]), axes=[2]), noise),
            axis=1,
            keepdims=0,
        )
        dtype = get.get_int("dtype", ir.DataType.INT32)
    else:  # Dropout
        ratio = build.setting(0.5, np.float32) if node.inputs[1] is None else as_float(inputs[1])
        ratio = build("Mul", ratio, as_float(inputs[-1]))
        kept = build("Not", build("Less", drawn(uniform), ratio))
        gain = build("Div", as_float(kept), build("Sub", build.setting(1, np.float32), ratio))
        return [build("Cast", build("Mul", as_float(inputs[0]), gain), to=dtype), kept]
    return [build("Cast", result, to=dtype)]
