"""Classifies pictures with a pretrained ResNet-18, or fine-tunes it on a folder of them.

    python examples/resnet18.py classify cat.jpg
    python examples/resnet18.py finetune pets/ --checkpoint pets.safetensors
    python examples/resnet18.py classify cat.jpg --checkpoint pets.safetensors

`pets/` holds a folder of pictures for each class. It needs the extra `pretrained`.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import pullback as pb
from pullback import nn, optim

MODEL = "timm/resnet18.a1_in1k"
# That repository does not name ImageNet's classes. The configuration of this one does.
CLASS_NAMES = "microsoft/resnet-50"
# How the model's training data was prepared.
CROP = 0.95
MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
RENAMED = {"running_var": "running_variance", "downsample.": "downsample.layers."}


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        stride = outputs // inputs
        self.conv1, self.bn1 = convolution(inputs, outputs, 3, stride), nn.BatchNorm(outputs)
        self.conv2, self.bn2 = convolution(outputs, outputs, 3), nn.BatchNorm(outputs)
        skip = (
            [convolution(inputs, outputs, 1, stride), nn.BatchNorm(outputs)] if stride > 1 else []
        )
        self.downsample = nn.Sequential(*skip)

    def forward(self, x: pb.Tensor) -> pb.Tensor:
        y = nn.relu(self.bn1(self.conv1(x)))
        return nn.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self, classes: int = 1000) -> None:
        self.conv1, self.bn1 = convolution(3, 64, 7, stride=2), nn.BatchNorm(64)
        self.layer1 = [Block(64, 64), Block(64, 64)]
        self.layer2 = [Block(64, 128), Block(128, 128)]
        self.layer3 = [Block(128, 256), Block(256, 256)]
        self.layer4 = [Block(256, 512), Block(512, 512)]
        self.fc = nn.Linear(512, classes)

    def forward(self, pixels: Any) -> pb.Tensor:
        """The logits of (batch, height, width, 3) pixels from 0 to 255."""
        x = (pb.asarray(pixels, pb.float32) / 255 - MEAN) / DEVIATION
        x = nn.max_pool2d(nn.relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        for block in *self.layer1, *self.layer2, *self.layer3, *self.layer4:
            x = block(x)
        return self.fc(x.mean(axis=(1, 2)))


def fetch(source: str, name: str) -> Path:
    """A file of a folder, or of a repository on the Hugging Face hub."""
    if Path(source).is_dir():
        return Path(source, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source, name))


def pretrained(source: str = MODEL) -> ResNet18:
    state = {}
    for name, value in pb.load(fetch(source, "model.safetensors")).items():
        for theirs, ours in RENAMED.items():
            name = name.replace(theirs, ours)
        if value.ndim == 4:  # PyTorch's filters are OIHW
            state[name] = pb.permute_dims(value, (2, 3, 1, 0))
        elif value.ndim == 2:
            state[name] = value.T
        elif value.ndim == 1:
            state[name.replace("weight", "gain")] = value
    model = ResNet18()
    model.load_state(state)
    return model.eval()


def imagenet_classes(source: str) -> list[str]:
    """The names in a folder's config.json, or numbers if it has none."""
    config = fetch(source if Path(source).is_dir() else CLASS_NAMES, "config.json")
    names = json.loads(config.read_bytes()).get("id2label", {}) if config.exists() else {}
    return [names.get(str(number), f"class {number}") for number in range(1000)]


def read_picture(path: Path, size: int) -> Any:
    """The pixels of a square from the middle."""
    with Image.open(path) as file:
        picture = ImageOps.exif_transpose(file).convert("RGB")
    return np.asarray(ImageOps.fit(picture, (size, size), bleed=(1 - CROP) / 2))


def classify(args: argparse.Namespace) -> None:
    if args.checkpoint:
        saved = pb.load(args.checkpoint)
        classes, model = saved["classes"], ResNet18(len(saved["classes"])).eval()
        model.load_state(saved["model"])
    else:
        classes, model = imagenet_classes(args.model), pretrained(args.model)
    for path in args.pictures:
        chances = nn.softmax(model(read_picture(path, args.size)[None]))[0]
        print(path)
        for chance, number in zip(*pb.top_k(chances, min(5, len(classes))), strict=True):
            print(f"  {chance:6.1%}  {classes[number]}")


def finetune(args: argparse.Namespace) -> None:
    suffixes = Image.registered_extensions()
    paths = sorted(path for path in args.folder.glob("*/*") if path.suffix.lower() in suffixes)
    classes = sorted({path.parent.name for path in paths})
    if len(classes) < 2:
        raise SystemExit(f"{args.folder} needs a folder of pictures for each of 2 or more classes")
    pixels = np.stack([read_picture(path, args.size) for path in paths])
    labels = np.array([classes.index(path.parent.name) for path in paths])

    # The model stays in eval mode: small batches would spoil the moments of its batch norms.
    model = pretrained(args.model)
    model.fc = nn.Linear(512, len(classes), initializer=nn.init.zeros)
    variables = model.trainable_variables()
    # The new weight and bias come last, and have much further to go than the others.
    old, new = optim.Adam(args.lr), optim.Adam(30 * args.lr)

    @pb.jit
    def step(pixels: pb.Tensor, labels: pb.Tensor) -> pb.Tensor:
        with pb.Tape() as tape:
            loss = nn.cross_entropy(model(pixels), labels)
        pairs = list(zip(tape.gradient(loss, variables), variables, strict=True))
        old.apply_gradients(pairs[:-2])
        new.apply_gradients(pairs[-2:])
        return loss

    for epoch in range(1, args.epochs + 1):
        batches = pb.io.batches((pixels, labels), min(args.batch, len(paths)), drop_last=True)
        losses = [step(*batch).item() for batch in batches]
        print(f"epoch {epoch}  loss {np.mean(losses):.4f}", flush=True)
    pb.save(args.checkpoint, {"classes": classes, "model": model})


def main(argv: Sequence[str] | None = None) -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    shared.add_argument("--size", type=int, default=224, help="of a picture's side, in pixels")
    shared.add_argument("--device", default="cpu")
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("classify", parents=[shared])
    command.add_argument("pictures", type=Path, nargs="+")
    command.add_argument("--checkpoint", type=Path, help="from finetune, in place of --model")
    command.set_defaults(run=classify)

    command = commands.add_parser("finetune", parents=[shared])
    command.add_argument("folder", type=Path)
    command.add_argument("--checkpoint", type=Path, default="resnet18.safetensors")
    command.add_argument("--epochs", type=int, default=5)
    command.add_argument("--batch", type=int, default=16)
    command.add_argument("--lr", type=float, default=1e-4)
    command.set_defaults(run=finetune)

    args = parser.parse_args(argv)
    with pb.device(args.device):
        args.run(args)


if __name__ == "__main__":
    main()
