"""Whole models: their values, gradients, layouts and fused layers."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim

pytest.importorskip("onnx")

from tests.onnx import builders
from tests.onnx.builders import assert_close, model, normal, peer, tokens


@pytest.fixture(autouse=True)
def few_kernels(request):
    """These test the importer, so only `--full` waits for tuned kernels to compile."""
    with pb.kernels("auto" if request.config.getoption("--full") else "reference"):
        yield


def ops_in(function, *inputs):
    graph = pb.make_graph(function, *map(pb.asarray, inputs))
    return [node.op.name for node in graph._staged.body.nodes]


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit], ids=["eager", "jit"])
def test_sizes_are_dynamic(wrap, device):
    cnn, encoder = builders.cnn(), builders.encoder()
    run_cnn, run_encoder = (wrap(pb.onnx.load(proto, device)) for proto in (cnn, encoder))
    for batch, size in ((1, 5), (3, 8)):
        image, (ids, mask) = normal(batch, 3, size, size + 1), tokens(batch, size)
        assert_close(run_cnn(image), peer(cnn, image))
        assert_close(run_encoder(mask=mask, ids=ids), peer(encoder, ids, mask))


def test_host_data_follows_the_model(device):
    proto, x = model("g (float[2] x) => (float[2] y) { y = Mul (x, w) }", w=(2,)), normal(2)
    with pb.device("cpu"):
        loaded = pb.onnx.load(proto, device)
        for (y,) in loaded(x), pb.jit(loaded)(x):
            assert y.device is loaded.device
            assert_close([y], peer(proto, x))


def test_variables_are_the_weights_alone():
    found = {v.name: v.shape for v in pb.onnx.load(builders.cnn()).variables}
    assert found.keys() == {"w1", "b1", "gain", "bias", "w2", "per_channel", "w3", "w4", "b4"}
    assert found["w1"] == (3, 3, 3, 4)
    shared = model(
        """g (float[1, 2, 2] x) => (float[1, 2, 4] y) {
            m = Identity (mean)
            scales = Concat <axis = 0> (ones, twice)
            n = BatchNormalization (x, gain, gain, m, m)
            y = Resize (n, "", scales)
        }""",
        mean=(2,),
        gain=(2,),
        ones=np.ones(2, "f"),
        twice=np.float32([2]),
    )
    assert [v.name for v in pb.onnx.load(shared).variables] == ["gain"]


def test_images_stay_channels_last_between_convolutions():
    found = ops_in(pb.onnx.load(builders.cnn()), normal(1, 3, 4, 4))
    between = found[found.index("conv2d") : found.index("max_pool2d")]
    assert "permute_dims" not in between


def lstm():
    return model(
        """g (float[T, B, 3] x) => (float[T, 2, B, 2] y) {
            y = LSTM <direction = "bidirectional", hidden_size = 2> (x, w, r, b)
        }""",
        w=(2, 8, 3),
        r=(2, 8, 2),
        b=(2, 16),
    )


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (builders.cnn, [normal(2, 3, 4, 5)]),
        (builders.encoder, tokens(2, 4)),
        (lstm, [normal(3, 2, 3)]),
        (builders.doubling, [np.int64(3), np.float32([1, 1])]),
    ],
)
def test_gradients_match_differences(build, inputs):
    loaded = pb.onnx.load(build())

    def loss():
        y = loaded(*inputs)[0]
        return (y * normal(*y.shape)).sum()

    def gradients():
        with pb.Tape() as tape:
            value = loss()
        return [g + 0 for g in tape.gradient(value, loaded.variables)]

    found, step = gradients(), 1e-3
    assert_close(pb.jit(gradients)(), [g.numpy() for g in found])
    for gradient, variable in zip(found, loaded.variables, strict=True):
        start, direction = variable.numpy(), normal(*variable.shape)
        ends = []
        for offset in (step, -step, 0):
            variable.assign(start + offset * direction)
            ends.append(loss().item())
        slope = (gradient * direction).sum().item()
        assert slope == pytest.approx((ends[0] - ends[1]) / (2 * step), rel=1e-2, abs=1e-2)


def test_fine_tuning_lowers_a_loss():
    loaded, adam = pb.onnx.load(builders.encoder()), optim.Adam(0.02)
    ids, mask = tokens(3, 5)

    @pb.jit
    def step(ids, mask):
        with pb.Tape() as tape:
            loss = nn.cross_entropy(loaded(ids, mask)[0], ids % 8)
        gradients = tape.gradient(loss, loaded.variables)
        adam.apply_gradients(zip(gradients, loaded.variables, strict=True))
        return loss

    losses = [step(ids, mask).item() for _ in range(20)]
    assert losses[-1] < losses[0] / 2


def test_decomposed_layers_become_fused_ops():
    found = set(ops_in(pb.onnx.load(builders.encoder()), *tokens(2, 4)))
    assert {"layer_norm", "attention", "gelu"} <= found
    assert not {"erf", "softmax", "sqrt"} & found


@pytest.mark.parametrize("row", [[0, 0, 0], [1, 0, 1], [2, 1, 2], [-1, 0, 0]])
def test_fused_attention_is_exact_for_any_integer_mask(row):
    proto, ids, mask = builders.encoder(), tokens(1, 3)[0], np.int64([row])
    with np.errstate(over="ignore"):
        assert_close(pb.onnx.load(proto)(ids, mask), peer(proto, ids, mask))


def test_a_soft_mask_is_not_taken_for_a_hard_one():
    proto, inputs = builders.encoder(masked=-2), tokens(3, 4)
    assert_close(pb.onnx.load(proto)(*inputs), peer(proto, *inputs))


@pytest.mark.parametrize("name", ["one", "two", "half", "root"])
def test_a_pattern_with_another_constant_keeps_its_meaning(name):
    proto, inputs = builders.encoder(masked=-1), tokens(2, 4)
    next(each for each in proto.graph.initializer if each.name == name).raw_data = np.float32(
        4
    ).tobytes()
    assert_close(pb.onnx.load(proto)(*inputs), peer(proto, *inputs))


def test_if_is_one_op_under_jit():
    proto = model(
        """g (bool c, float[2] x) => (float[2] y) {
            y = If (c) <then_branch = a () => (float[2] p) { p = Mul (x, w) },
                        else_branch = b () => (float[2] q) {
                            q = Constant <value_floats = [1.0, 2.0]> ()
                        }>
        }""",
        w=(2,),
    )
    run = pb.jit(pb.onnx.load(proto))
    for flag in map(np.array, (True, False)):
        assert_close(run(flag, normal(2)), peer(proto, flag, normal(2)))


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit], ids=["eager", "jit"])
def test_a_loop_stops_at_its_count_or_its_condition(wrap):
    run = wrap(pb.onnx.load(builders.doubling()))
    for trips, steps in ((0, 0), (2, 2), (2**63 - 1, 5)):
        assert_close(run(np.array(trips), np.ones(2, "f")), [np.float32([2**steps, 3**steps])])


def test_a_loop_whose_length_depends_on_data_runs_only_eagerly():
    loaded, x = pb.onnx.load(builders.doubling(stack=True)), np.ones(2, "f")
    assert [loaded(trips, x)[1].shape for trips in (0, 9)] == [(0, 2), (5, 2)]
    with pytest.raises(pb.NoValueError, match="Loop"):
        pb.jit(lambda x: loaded(9, x))(x)


@pytest.mark.parametrize(
    ("line", "is_scan"),
    [
        ("row = Gather (x, i)", True),
        (
            "n = Unsqueeze (i, zero) s = Slice (x, zero, n) row = ReduceSum <keepdims = 0> (s)",
            False,
        ),
    ],
)
def test_a_counted_loop_is_a_scan_unless_its_shapes_change(line, is_scan):
    proto = model(
        f"""g (float[3] x) => (float[3] y) {{
            y = Loop (three, yes) <body = b (int64 i, bool go) => (bool more, float row) {{
                more = Identity (go)
                {line}
            }}>
        }}""",
        three=np.int64(3),
        yes=np.array(True),
        zero=np.int64([0]),
    )
    loaded, x = pb.onnx.load(proto), np.float32([1, 2, 4])
    assert_close(pb.jit(loaded)(x), [x if is_scan else np.float32([0, 1, 3])])
    assert ("scan" in ops_in(loaded, x)) == is_scan


LENGTHS = {"n": np.int32([4, 2])}
UNUSUAL = {
    "Conv <strides = [2, 1, 2], pads = [1, 0, 1, 0, 1, 1], dilations = [2, 1, 1], "
    "group = 2> (x, w, b)": (
        (2, 4, 5, 4, 5),
        {"w": (6, 2, 2, 3, 2), "b": (6,)},
    ),
    'Conv <auto_pad = "SAME_LOWER", strides = [2]> (x, w)': ((1, 2, 8), {"w": (3, 2, 3)}),
    "ConvTranspose <strides = [2, 3], pads = [1, 0, 0, 2], output_padding = [1, 1], "
    "group = 2> (x, w, b)": (
        (2, 4, 3, 3),
        {"w": (4, 3, 3, 2), "b": (6,)},
    ),
    "ConvTranspose <strides = [2, 1, 2], group = 2> (x, w)": (
        (1, 4, 2, 3, 2),
        {"w": (4, 1, 2, 2, 3)},
    ),
    "AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], "
    "ceil_mode = 1, count_include_pad = 1> (x)": (
        (1, 2, 6, 7),
        {},
    ),
    "Softmax <axis = 1> (x)": ((2, 3, 4), {}),
    "Pad (x, p)": ((3, 4), {"p": np.int64([-1, 2, 1, -3])}),
    'LSTM <hidden_size = 2, direction = "bidirectional"> (x, w, r, b, n)': (
        (4, 2, 3),
        {"w": (2, 8, 3), "r": (2, 8, 2), "b": (2, 16), **LENGTHS},
    ),
    "LSTM <hidden_size = 2, clip = 0.3, input_forget = 1> (x, w, r, b, n)": (
        (4, 2, 3),
        {"w": (1, 8, 3), "r": (1, 8, 2), "b": (1, 16), **LENGTHS},
    ),
    'GRU <hidden_size = 2, direction = "reverse", linear_before_reset = 1> (x, w, r, b, n)': (
        (4, 2, 3),
        {"w": (1, 6, 3), "r": (1, 6, 2), "b": (1, 12), **LENGTHS},
    ),
    'GRU <hidden_size = 2, activations = ["HardSigmoid", "Elu"], '
    "activation_alpha = [0.3, 0.7], activation_beta = [0.4]> (x, w, r)": (
        (4, 2, 3),
        {"w": (1, 6, 3), "r": (1, 6, 2)},
    ),
}


@pytest.mark.parametrize("call", UNUSUAL)
def test_what_the_node_cases_leave_out(call):
    pytest.importorskip("onnxruntime")
    shape, initializers = UNUSUAL[call]
    proto = model(f"g (float[] x) => (float[] y) {{ y = {call} }}", opset=11, **initializers)
    assert_close(pb.onnx.load(proto)(normal(*shape)), peer(proto, normal(*shape)))


def test_a_loop_of_no_steps_whose_body_slices_by_the_step():
    proto = builders.model(
        """g (int64 trips, float[5, 2] x) => (float[] rows) {
            rows = Loop (trips, "") <body = step (int64 i, bool go) => (bool go, float[] row) {
                start = Unsqueeze (i, zero)
                end = Add (start, one)
                row = Slice (x, start, end)
            }>
        }""",
        zero=np.int64([0]),
        one=np.int64([1]),
    )
    x = builders.normal(5, 2)
    for trips in 3, 0:
        builders.assert_close(pb.onnx.load(proto)(trips, x), [x[:trips, None]])


def test_a_product_of_integers_with_a_bias_stays_exact():
    text = "g (int64[1, 1] x) => (int64[1, 1] y) { p = MatMul (x, w) y = Add (p, b) }"
    proto = builders.model(text, w=np.int64([[2**30 + 1]]), b=np.int64([1]))
    (y,) = pb.onnx.load(proto)([[3]])
    assert (y.dtype, y.tolist()) == ("int64", [[3 * 2**30 + 4]])


def test_a_real_signal_needs_no_last_axis():
    text = 'g (float[1, 8] x) => (float[] y) { y = STFT (x, four, "", four) }'
    x = builders.normal(1, 8)
    z = np.fft.rfft(x.reshape(1, 2, 4))
    found = pb.onnx.load(builders.model(text, four=np.int64(4)))(x)
    builders.assert_close(found, [np.stack([z.real, z.imag], -1)])
