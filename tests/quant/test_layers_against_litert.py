"""Each integer layer gives the bits of LiteRT's reference kernel, run as a model of one op."""

import numpy as np
import pytest

import pullback as pb
from pullback import quant
from pullback.quant import Quantization

litert = pytest.importorskip("ai_edge_litert.interpreter")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
flatbuffers = pytest.importorskip("flatbuffers")

ACTIVATIONS = [None, "relu", "relu_n1_to_1", "relu6"]  # in the order of their codes
PADDINGS = ["same", "valid"]
TRIALS = 12


def oracle(op, given, constants, output, options=None, **fields):
    """`given` and `constants` are pairs of an array and its quantization."""
    model, graph, operator = schema.ModelT(), schema.SubGraphT(), schema.OperatorT()
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, op)
    model.version, model.operatorCodes, model.subgraphs = 3, [code], [graph]
    model.buffers, graph.tensors, graph.operators = [schema.BufferT()], [], [operator]
    for i, (array, q) in enumerate([*given, *constants, (np.zeros(1, output.dtype), output)]):
        tensor = schema.TensorT()
        tensor.shape, tensor.type = (
            array.shape,
            getattr(schema.TensorType, array.dtype.name.upper()),
        )
        if q:
            tensor.quantization = numbers = schema.QuantizationParametersT()
            numbers.scale, numbers.zeroPoint = (
                np.ravel(x).tolist() for x in (q.scale, q.zero_point)
            )
            numbers.quantizedDimension = q.axis or 0
        if 0 <= i - len(given) < len(constants):
            tensor.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT())
            model.buffers[-1].data = np.frombuffer(array.tobytes(), "uint8")
        graph.tensors.append(tensor)
    *operator.inputs, last = range(len(graph.tensors))
    graph.inputs, graph.outputs, operator.outputs = [*range(len(given))], [last], [last]
    if options:
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
        operator.builtinOptions = getattr(schema, f"{options}T")()
        vars(operator.builtinOptions).update(fields)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = litert.Interpreter(
        model_content=bytes(builder.Output()),
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
    )
    interpreter.allocate_tensors()
    for i, (array, _) in enumerate(given):
        interpreter.set_tensor(i, array)
    interpreter.invoke()
    return interpreter.get_tensor(last)


class Draw:
    """Random tensors and quantizations of one dtype."""

    def __init__(self, dtype):
        self.rng, self.dtype = np.random.default_rng(0), dtype

    def values(self, *shape):
        return self.rng.integers(0, 256, shape, "uint8").view(self.dtype)

    def quantization(self, scale=0.05):
        zero = self.rng.integers(64, 192) + np.iinfo(self.dtype).min
        return Quantization(scale * self.rng.uniform(0.5, 2), zero, self.dtype)

    def weights(self, channels, axis):
        """Ours, and the same for LiteRT's layout."""
        if self.dtype == "uint8":
            return [self.quantization(0.001)] * 2
        scales = self.rng.uniform(0.0005, 0.002, channels)
        return Quantization(scales, axis=-1), Quantization(scales, axis=axis)

    def bias(self, channels, x, w):
        scale = x.scale * np.asarray(w.scale)
        quantization = Quantization(scale, 0, "int32", None if w.axis is None else 0)
        return self.rng.integers(-9999, 9999, channels, "int32"), quantization


@pytest.fixture(params=["int8", "uint8"])
def draw(request):
    return Draw(request.param)


def check(layer, inputs, expected):
    for kernels in "reference", "auto":
        with pb.kernels(kernels):
            np.testing.assert_array_equal(layer(*inputs).numpy(), expected, strict=True)


@pytest.mark.parametrize("copies", [0, 1, 2], ids=["dense", "depthwise", "depthwise twice"])
def test_convolution(draw, copies):
    for trial in range(TRIALS):
        x, channels = draw.values(2, 21, 18, 5), 5 * copies or 19
        w = draw.values(3, 3, 1 if copies else 5, channels)
        input, output = draw.quantization(), draw.quantization(0.03)
        ours, theirs = draw.weights(channels, 3 if copies else 0)
        bias = draw.bias(channels, input, ours)
        stride, dilation = (1, 2) if trial % 3 == 0 else (trial % 3, 1)
        expected = oracle(
            "DEPTHWISE_CONV_2D" if copies else "CONV_2D",
            [(x, input)],
            [(w.transpose((2, 0, 1, 3) if copies else (3, 0, 1, 2)), theirs), bias],
            output,
            "DepthwiseConv2DOptions" if copies else "Conv2DOptions",
            padding=trial % 2,
            strideH=stride,
            strideW=stride,
            dilationHFactor=dilation,
            dilationWFactor=dilation,
            depthMultiplier=copies,
            fusedActivationFunction=trial % 4,
        )
        layer = quant.Conv2d(
            w,
            bias[0],
            input=input,
            weights=ours,
            output=output,
            stride=stride,
            padding=PADDINGS[trial % 2],
            dilation=dilation,
            groups=5 if copies else 1,
            activation=ACTIVATIONS[trial % 4],
        )
        check(layer, [x], expected)


def test_linear(draw):
    for trial in range(TRIALS):
        x, w = draw.values(50, 37), draw.values(37, 70)
        input, output = draw.quantization(), draw.quantization(0.03)
        ours, theirs = draw.weights(70, 0)
        bias, activation = draw.bias(70, input, ours), ACTIVATIONS[trial % 4]
        expected = oracle(
            *("FULLY_CONNECTED", [(x, input)], [(w.T, theirs), bias], output),
            "FullyConnectedOptions",
            fusedActivationFunction=trial % 4,
        )
        layer = quant.Linear(
            w, bias[0], input=input, weights=ours, output=output, activation=activation
        )
        check(layer, [x], expected)


def test_add(draw):
    for trial in range(TRIALS):
        inputs = draw.values(90, 70), draw.values(90 if trial % 3 else 1, 70)
        a, b, output = (draw.quantization() for _ in range(3))
        given = [*zip(inputs, (a, b), strict=True)]
        expected = oracle("ADD", given, [], output, "AddOptions", fusedActivationFunction=trial % 4)
        check(quant.Add(a, b, output, activation=ACTIVATIONS[trial % 4]), inputs, expected)


@pytest.mark.parametrize("axes", [(1, 2), (3,), (0, 2)])
def test_mean(draw, axes):
    for trial in range(TRIALS):
        x, input, keep = draw.values(3, 7, 2 + trial, 41), draw.quantization(), trial % 2 == 0
        output = draw.quantization(0.02) if trial % 3 else input
        constants = [(np.array(axes, "int32"), None)]
        expected = oracle("MEAN", [(x, input)], constants, output, "ReducerOptions", keepDims=keep)
        check(quant.Mean(input, output, axes, keepdims=keep), [x], expected)


@pytest.mark.parametrize(
    ("op", "layer"), [("AVERAGE_POOL_2D", quant.AvgPool2d), ("MAX_POOL_2D", quant.MaxPool2d)]
)
def test_pooling(draw, op, layer):
    for trial in range(TRIALS):
        x, q, stride = draw.values(2, 9, 8, 19), draw.quantization(), 1 + trial % 3
        expected = oracle(
            *(op, [(x, q)], [], q, "Pool2DOptions"),
            padding=trial % 2,
            strideH=stride,
            strideW=stride,
            filterHeight=3,
            filterWidth=2,
            fusedActivationFunction=trial % 4,
        )
        made = layer(q, (3, 2), stride, PADDINGS[trial % 2], activation=ACTIVATIONS[trial % 4])
        check(made, [x], expected)


@pytest.mark.parametrize("length", [1, 2, 10, 300])
def test_softmax(draw, length):
    for scale in np.geomspace(0.001, 40, TRIALS):
        x, q, beta = draw.values(20_000 // length, length), draw.quantization(scale), 0.7
        layer = quant.Softmax(q, beta)
        check(
            layer, [x], oracle("SOFTMAX", [(x, q)], [], layer.output, "SoftmaxOptions", beta=beta)
        )


@pytest.mark.parametrize("target", ["int8", "uint8"])
def test_requantize(draw, target):
    x, other = np.arange(256, dtype="uint8").view(draw.dtype), Draw(target)
    for scale in np.geomspace(0.001, 1, TRIALS):
        input, output = draw.quantization(), other.quantization(scale)
        check(quant.Requantize(input, output), [x], oracle("QUANTIZE", [(x, input)], [], output))


def test_quantize(draw):
    for _ in range(3):
        q = draw.quantization()
        ties = (np.arange(-600, 600) / 2 * q.scale).astype("float32")
        x = np.stack([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        expected = oracle("QUANTIZE", [(x, None)], [], q)
        check(lambda x, q=q: quant.quantize(x, q), [x], expected)
        check(pb.jit(lambda x, q=q: quant.quantize(x, q)), [x], expected)
