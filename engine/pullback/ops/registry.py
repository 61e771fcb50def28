"""The list of built-in ops, which the tests and `doctor` go through, and their tuned kernels."""

import importlib
import operator
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from pullback.core.dtypes import float32, float64
from pullback.core.kernel import Kernel
from pullback.core.op import Op

AnyOp = TypeVar("AnyOp", bound=Op)

BUILTIN: dict[str, Op] = {}

# The families whose launchers never compute or wait in Python. See `Kernel._replayable`.
_ONLY_LAUNCH = {
    *("attention", "conv", "integer", "loss", "lstm", "matmul"),
    *("norm", "pool", "reduce", "softmax"),
}


def builtin(
    op: AnyOp,
    *,
    only_moves: bool = False,
    on_host: Callable[..., Any] | None = None,
) -> AnyOp:
    """The options are explained in `Op`."""
    assert op.name not in BUILTIN, op.name
    BUILTIN[op.name], op._trusted = op, True
    op._only_moves, op._on_host = only_moves, on_host
    return op


def builtin_ops() -> dict[str, Op]:
    """Every built-in op, with those of the packages that load on first use."""
    package = importlib.import_module("pullback")
    for module in pkgutil.walk_packages(package.__path__, "pullback."):
        if module.name.split(".")[1] not in ("cli", "testing", "onnx", "tflite"):
            importlib.import_module(module.name)
    return dict(BUILTIN)


def tuned(
    family: str,
    name: str,
    pays_on_cpu: Callable[..., bool] | None,
    *,
    accepts: Callable[..., bool] = lambda *specs, **params: True,
    strided: bool = False,
    integers: bool = False,
) -> dict[str, Any]:
    """The `cpu` and `cuda` arguments of an op, for kernels of float32 and float64, or integers."""

    def takes(*specs: Any, **params: Any) -> bool:
        return any(spec.inexact for spec in specs) != integers and accepts(*specs, **params)

    kernels = {}
    for kind, pays in ("cpu", pays_on_cpu), ("cuda", None):
        path = f"pullback_kernels.{family}.{kind}:{name}"
        kernel = Kernel(path, dtypes=(float32, float64), accepts=takes, pays=pays, strided=strided)
        kernel._replayable, kernels[kind] = family in _ONLY_LAUNCH, kernel
    return kernels


def copying(kernel: Callable[..., None]) -> dict[str, Any]:
    """The same, for a kernel that only copies, by the `assign(target, source)` it is given."""

    def on_cpu(*arrays: Any, **params: Any) -> None:
        from pullback_kernels.elementwise.cpu_fill import assign

        kernel(assign, *arrays, **params)

    def on_gpu(*arrays: Any, **params: Any) -> None:
        kernel(lambda target, source: operator.setitem(target, ..., source), *arrays, **params)

    def narrow(*specs: Any, **params: Any) -> bool:
        return specs[0].dtype.itemsize <= 8

    cpu = Kernel(on_cpu, accepts=narrow, pays=at_least(1 << 14), strided=True)
    cuda = Kernel(on_gpu, strided=True)
    cpu._replayable = cuda._replayable = True
    return {"cpu": cpu, "cuda": cuda}


def at_least(elements: int) -> Callable[..., bool]:
    """Whether any input has this many elements."""
    return lambda *specs, **params: any(spec.size >= elements for spec in specs)
