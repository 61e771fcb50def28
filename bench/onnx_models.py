"""all-MiniLM-L6-v2 from its ONNX file, eager and compiled, against ONNX Runtime."""

import functools
from typing import Any

import numpy as np

import pullback as pb
from bench import harness

# (batch, tokens)
SIZES = ((1, 16), (1, 128), (8, 128))
TOLERANCE = 1e-4


def sentences(batch: int, tokens: int) -> dict[str, Any]:
    """Random tokens. Each sentence after the first has more padding."""
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, tokens))
    lengths = tokens - np.arange(batch) * (tokens // (2 * batch))
    mask = (np.arange(tokens) < lengths[:, None]).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def peer(path: str, device: str) -> Any:
    import onnxruntime

    from pullback_kernels.runtime.cpu import host

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = host.threads()
    provider = "CPUExecutionProvider" if device == "cpu" else "CUDAExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise SystemExit(f"this ONNX Runtime has no {provider}")
    return onnxruntime.InferenceSession(path, options, providers=[provider])


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", metavar="FILE", help="by default, downloaded from Hugging Face")
    options = parser.parse_args()
    path = options.model
    if path is None:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model, session = pb.onnx.load(path, options.device), peer(path, options.device)
    compiled = pb.jit(model)

    def hidden_states(function: Any, inputs: dict[str, Any]) -> Any:
        with pb.device(options.device):
            return function(**inputs)[0].numpy()

    rows = []
    for batch, tokens in SIZES:
        inputs = sentences(batch, tokens)
        contenders = {
            "eager": functools.partial(hidden_states, model, inputs),
            "compiled": functools.partial(hidden_states, compiled, inputs),
            "onnxruntime": functools.partial(session.run, None, inputs),
        }
        (expected,) = contenders["onnxruntime"]()
        error = max(
            float(abs(contenders[name]() - expected).max()) for name in ("eager", "compiled")
        )
        if not error <= TOLERANCE:
            raise SystemExit(f"at {batch} x {tokens}, the results differ by {error}")
        seconds = harness.race(contenders, options.device, options.rounds)
        times = {f"{name} ms": 1e3 * each for name, each in seconds.items()}
        ratio = seconds["compiled"] / seconds["onnxruntime"]
        rows.append(
            {
                "input": f"{batch} x {tokens}",
                **times,
                "compiled / onnxruntime": ratio,
                "error": error,
            }
        )
    harness.report(rows, options)


if __name__ == "__main__":
    main()
