"""The number formats: what each can hold, and how a layer is written in it."""

from functools import partial

import onnx_ir as ir

from apex.onnx.formats.base import Format
from apex.onnx.formats.half.writer import HalfWriter
from apex.onnx.formats.int8.writer import OPERATORS, Int8Writer
from apex.onnx.measures import L2
from apex.onnx.passes.tie import tie_weights

FORMATS = {
    form.name: form
    for form in (
        Format("fp16", 9, partial(HalfWriter, ir.DataType.FLOAT16)),
        Format("bf16", 13, partial(HalfWriter, ir.DataType.BFLOAT16)),
        Format("int8", 10, Int8Writer, is_fitted=True, measure=L2, passes=[tie_weights], operators=OPERATORS),
        Format("fp32", 9, partial(HalfWriter, ir.DataType.FLOAT)),  # only checks an export
    )
}
