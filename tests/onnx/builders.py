"""Small models, written in ONNX's text format, and ONNX's own cases for each op."""

import os
import pickle
import warnings

import numpy as np
import onnx.parser

import onnx
from onnx import numpy_helper


def model(text, opset=18, **initializers):
    """A tuple for an initializer is the shape of random float32 weights."""
    made = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {text}')
    rng = np.random.default_rng(0)
    for name, value in initializers.items():
        array = rng.normal(0, 0.5, value).astype("float32") if type(value) is tuple else value
        made.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return made


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def peer(proto, *inputs):
    """The outputs by ONNX Runtime if it is installed, and otherwise by ONNX's own evaluator."""
    feed = dict(zip((port.name for port in proto.graph.input), inputs, strict=True))
    try:
        import onnxruntime
    except ImportError:
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(proto).run(None, feed)
    # Its own patterns take any power for a layer norm's square.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feed)


def assert_close(outputs, expected):
    for y, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(y.numpy(), wanted, rtol=1e-4, atol=1e-5, strict=True)


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def node_cases(config, tmp_path_factory):
    """A pickle of them. They are slow to generate, so the workers and later runs share it."""
    cache = getattr(config, "cache", None)
    folder = cache.mkdir("onnx") if cache else tmp_path_factory.mktemp("onnx")
    path = folder / f"{onnx.__version__}-{np.__version__}.pickle"
    if not path.exists():
        # Unlike the loader, this also works in versions of onnx that ship their cases as files.
        from onnx.backend.test.case.node import collect_testcases

        with warnings.catch_warnings(action="ignore"):
            found = [case for case in collect_testcases(None) if "_expanded" not in case.name]
        own = path.with_suffix(f".{os.getpid()}")
        own.write_bytes(pickle.dumps(found))
        own.replace(path)
    return path


def cnn():
    return model(
        """cnn (float[N, 3, H, W] image) => (float[N, 5] logits) {
            a = Conv <pads = [1, 1, 1, 1]> (image, w1, b1)
            b = BatchNormalization (a, gain, bias, mean, variance)
            c = Relu (b)
            d = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (c)
            e = Conv <pads = [1, 1, 1, 1], group = 2> (d, w2)
            f = Mul (e, per_channel)
            g = Add (f, d)
            h = Resize <mode = "linear"> (g, "", scales)
            i = Concat <axis = 1> (h, h)
            j = ConvTranspose <strides = [2, 1]> (i, w3)
            k = GlobalAveragePool (j)
            l = Flatten (k)
            logits = Gemm <transB = 1> (l, w4, b4)
        }""",
        w1=(4, 3, 3, 3),
        b1=(4,),
        gain=(4,),
        bias=(4,),
        mean=(4,),
        w2=(4, 2, 3, 3),
        per_channel=(4, 1, 1),
        w3=(8, 3, 2, 2),
        w4=(5, 3),
        b4=(5,),
        variance=np.float32([1, 2, 3, 4]),
        scales=np.float32([1, 1, 2, 2]),
    )


def encoder(masked=-3.4028234663852886e38):
    """A transformer's layer as PyTorch exports it at opset 11."""
    return model(
        """encoder (int64[B, T] ids, int64[B, T] mask) => (float[B, T, 8] y) {
            x = Gather (table, ids)
            m0 = Unsqueeze <axes = [1, 2]> (mask)
            m1 = Cast <to = 1> (m0)
            m2 = Sub (one, m1)
            m3 = Mul (m2, masked)
            mean = ReduceMean <axes = [-1]> (x)
            d = Sub (x, mean)
            d2 = Pow (d, two)
            variance = ReduceMean <axes = [-1]> (d2)
            v1 = Add (variance, eps)
            deviation = Sqrt (v1)
            n0 = Div (d, deviation)
            n1 = Mul (n0, gain)
            n = Add (n1, bias)
            p0 = MatMul (n, w)
            p = Add (b, p0)
            whole = Shape (ids)
            shape = Concat <axis = 0> (whole, heads)
            split = Reshape (p, shape)
            plain = Reshape (n, shape)
            q = Transpose <perm = [0, 2, 1, 3]> (split)
            k = Transpose <perm = [0, 2, 3, 1]> (plain)
            s0 = MatMul (q, k)
            s1 = Div (s0, two)
            s2 = Add (s1, m3)
            weights = Softmax <axis = 3> (s2)
            a0 = MatMul (weights, q)
            a1 = Transpose <perm = [0, 2, 1, 3]> (a0)
            joined = Shape (x)
            a = Reshape (a1, joined)
            h0 = MatMul (a, w2)
            h = Add (h0, b2)
            g0 = Div (h, root)
            g1 = Erf (g0)
            g2 = Add (g1, one)
            g3 = Mul (h, g2)
            g = Mul (g3, half)
            o0 = MatMul (g, w3)
            o = Add (o0, b3)
            y = Add (o, x)
        }""",
        opset=11,
        table=(20, 8),
        gain=(8,),
        bias=(8,),
        w=(8, 8),
        b=(8,),
        w2=(8, 6),
        b2=(6,),
        w3=(6, 8),
        b3=(8,),
        heads=np.int64([2, 4]),
        **dict(zip(("one", "two", "half"), np.float32([1, 2, 0.5]), strict=True)),
        **dict(zip(("root", "eps", "masked"), np.float32([2**0.5, 1e-5, masked]), strict=True)),
    )


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(-20, 20, (batch, length))
    return ids, (np.arange(length) < length - np.arange(batch)[:, None]).astype("int64")


def doubling(stack=False):
    """Multiplies x by w until its sum passes 100, at most `trips` times."""
    extra = (", float[?, 2] all", ", all", ", float[2] row", "row = Identity (new)")
    output, result, declared, line = extra if stack else [""] * 4
    return model(
        f"""doubling (int64 trips, float[2] x) => (float[2] y{output}) {{
            y{result} = Loop (trips, yes, x) <body = step (int64 i, bool go, float[2] old)
                    => (bool more, float[2] new{declared}) {{
                new = Mul (old, w)
                total = ReduceSum <keepdims = 0> (new)
                more = Less (total, bound)
                {line}
            }}>
        }}""",
        w=np.float32([2, 3]),
        yes=np.array(True),
        bound=np.float32(100),
    )
