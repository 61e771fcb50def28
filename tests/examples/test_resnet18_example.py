"""The pretrained ResNet-18 agrees with PyTorch, knows a photograph, and learns new classes."""

import numpy as np
import pytest

import pullback as pb
from hub import downloaded

Image = pytest.importorskip("PIL.Image")

from examples import resnet18  # noqa: E402


@pytest.fixture(scope="module")
def folder():
    return downloaded(resnet18.MODEL, "model.safetensors")


@pytest.fixture
def photograph():
    cbook = pytest.importorskip("matplotlib.cbook")
    return cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)


def logits_in_torch(folder, pixels):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    w, f = load_file(folder / "model.safetensors"), torch.nn.functional

    def unit(x, conv, norm, stride=1):
        filters = w[f"{conv}.weight"]
        x = f.conv2d(x, filters, stride=stride, padding=filters.shape[-1] // 2)
        parts = "running_mean", "running_var", "weight", "bias"
        return f.batch_norm(x, *(w[f"{norm}.{part}"] for part in parts))

    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    x = ((torch.tensor(pixels) / 255 - mean) / deviation).permute(0, 3, 1, 2)
    x = f.max_pool2d(f.relu(unit(x, "conv1", "bn1", 2)), 3, 2, 1)
    for name in (f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)):
        shrinks = f"{name}.downsample.0.weight" in w
        y = f.relu(unit(x, f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1))
        skip = unit(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if shrinks else x
        x = f.relu(unit(y, f"{name}.conv2", f"{name}.bn2") + skip)
    return f.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"]).numpy()


def test_the_logits_match_torch_eager_compiled_and_exported(folder, photograph):
    picture = resnet18.read_picture(photograph, 224)
    pixels = np.stack([picture, 255 - picture[::-1]])
    expected, model = logits_in_torch(folder, pixels), resnet18.pretrained(str(folder))
    for run in model, pb.jit(model):
        np.testing.assert_allclose(run(pixels).numpy(), expected, rtol=0, atol=1e-3)

    runtime = pytest.importorskip("onnxruntime")
    exported = pb.onnx.export(pb.make_graph(model, pixels))
    (logits,) = runtime.InferenceSession(exported.SerializeToString()).run(None, {"x0": pixels})
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
    assert [node.op_type for node in exported.graph.node].count("Transpose") == 1


def test_it_names_what_a_photograph_shows(folder, photograph, capsys):
    downloaded(resnet18.CLASS_NAMES, "config.json")
    resnet18.main(["classify", photograph])
    assert "military uniform" in capsys.readouterr().out


def test_fine_tuning_lowers_the_loss_and_tells_new_pictures_apart(folder, tmp_path, capsys):
    rng = np.random.default_rng(0)

    def draw(path, across):
        wave = np.sin(np.arange(64) * rng.uniform(0.4, 0.9) + rng.uniform(0, 6))
        pixels = 128 + wave[:, None, None] * rng.uniform(60, 100, 3) + rng.normal(0, 4, (64, 64, 3))
        path.parent.mkdir(exist_ok=True)
        Image.fromarray((pixels if across else pixels.swapaxes(0, 1)).astype("uint8")).save(path)
        return str(path)

    for number in range(8):
        draw(tmp_path / ("down", "across")[number % 2] / f"{number}.png", number % 2)
    options = ["--model", str(folder), "--size", "64", "--checkpoint", str(tmp_path / "tuned")]
    resnet18.main(["finetune", str(tmp_path), "--epochs", "8", *options])
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[0] == pytest.approx(np.log(2), abs=1e-3) and losses[-1] < 0.2 * losses[0]

    for across, name in enumerate(["down", "across"]):
        resnet18.main(["classify", draw(tmp_path / "new.png", across), *options])
        assert capsys.readouterr().out.splitlines()[1].endswith(name)


def test_a_folder_without_classes(tmp_path):
    with pytest.raises(SystemExit, match="needs a folder of pictures for each"):
        resnet18.main(["finetune", str(tmp_path)])
