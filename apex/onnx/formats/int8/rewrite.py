"""Write a copy of an fp32 graph with some of its weights in 8 bits, and some of their layers in integers."""

import functools
from collections.abc import Callable, Collection

import onnx_ir as ir

from apex.onnx.formats.int8 import tables
from apex.onnx.formats.int8.convolutions import ConvolutionWriter
from apex.onnx.formats.int8.matrices import MatrixWriter
from apex.onnx.formats.int8.weights import Weights, looks_up_rows
from apex.onnx.graph import Builder, inputs_of, name_of, op_of

# Gives a weight in floats again: the rows that it is asked for, or all of it.
Decode = Callable[[ir.Value | None], ir.Value]


def rewritten(
    fp32: ir.Model,
    weights: Weights,
    coded: Collection[ir.Value],
    integer: Collection[ir.Node],
    *,
    is_packed: bool,
) -> ir.Model:
    """It holds nodes that no output needs. `is_packed` asks for MatMulNBits."""
    model = fp32.clone()
    copies = dict(zip(fp32.graph.all_nodes(), model.graph.all_nodes(), strict=True))
    build = Builder(model)
    products, maps = MatrixWriter(build, is_packed), ConvolutionWriter(build, weights.grids)
    layers = {layer.node: layer for layer in weights.layers if layer.weight in coded}
    decoders = _stored(weights, coded, build, products)
    # A matrix comes back with its outputs first.
    transposed = {weight for weight, matrix in weights.matrices.items() if not matrix.is_turned}
    for original, node in copies.items():
        build.place, table = node, next(iter(original.inputs), None)
        if layer := layers.get(original):
            *replaced, last = (copies[member] for member in (original, *layer.followers))
            data, result, in_integers = inputs_of(node)[0], last.outputs[0], original in integer
            for member in replaced:
                build.retire(member.outputs[0])
            if layer.is_convolution:
                write = maps.in_integers if in_integers else maps.in_floats
                write(layer, data, weights.kernels[layer, in_integers], result)
            else:
                products.product(layer, data, weights.matrices[layer.weight], result, in_integers=in_integers)
        elif table in decoders and table not in transposed and looks_up_rows(original, table):
            build.replace(node.outputs[0], decoders[table](node.inputs[1]))
        elif op_of(node) in ("Add", "MaxPool"):
            products.pass_on(node)
            maps.pass_on(node)
    build.place = model.graph[0]
    for weight, decode in decoders.items():
        if all(reader in layers for reader in weight.consumers()):
            continue  # no other reader needs it in floats
        whole = build("Transpose", decode(None), perm=[1, 0]) if weight in transposed else decode(None)
        model.graph.initializers[name_of(weight)].replace_all_uses_with(whole)
    return model


def _stored(
    weights: Weights, coded: Collection[ir.Value], build: Builder, products: MatrixWriter
) -> dict[ir.Value, Decode]:
    decoders: dict[ir.Value, Decode] = {}
    for weight, matrix in weights.matrices.items():
        if weight in coded:
            products.store(matrix, name_of(weight))
            decoders[weight] = functools.partial(products.columns, matrix)
    for weight, table in weights.tables.items():
        if weight in coded:
            stored = build.constant(table.codes, f"{weight.name}_int8"), build.constant(table.scales, "scale")
            decoders[weight] = functools.partial(tables.values, build, stored)
    return decoders
