"""How each ONNX operator bears on precision: data only."""

PRODUCTS = frozenset(
    {"Attention", "Conv", "ConvTranspose", "DeformConv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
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

# These take either type, so they never need a cast.
SHAPE_READERS = frozenset({"Shape", "Size"})

NORMS = frozenset(
    {
        *("GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization"),
        *("MeanVarianceNormalization", "RMSNormalization"),
    }
)

# The size of their result does not follow the size of their input.
BOUNDED = NORMS | {"BatchNormalization", "Cos", "Erf", "HardSigmoid", "Sigmoid", "Sin", "Softmax", "Tanh"}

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
    **dict.fromkeys(("DFT", "Det", "STFT"), "has a wide range"),
}

# Inputs that are wrong after any rounding once they are large (angles, coordinates) or tiny (Log).
EXACT_INPUT = {"Cos": 0, "Sin": 0, "Log": 0, "GridSample": 1}

# Inputs in which a value next to 1 or 0 matters, as in 1 / sqrt(1 - alpha).
STEEP_INPUT = {"Div": 1, "Log": 0, "Reciprocal": 0, "Sqrt": 0}

SELECTIONS = frozenset({"NonMaxSuppression", "TopK"})

# Settings that ONNX allows in 16 bits, but that are not data.
SETTINGS = {"Dropout": (1,), "Resize": (1, 2), "Upsample": (1,)}

CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})

RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
