"""The filters of `causal_convolution`. The layer has them as [channels, 1, taps], and GGUF without the middle axis."""

from nntrainer_cli.interchange.huggingface.family import Tensors


def import_filters(tensors: Tensors, suffix: str) -> None:
    for name, tensor in tensors.items():
        if name.endswith(suffix):
            tensors[name] = tensor.reshape(tensor.shape[0], 1, *tensor.shape[1:])


def export_filters(tensors: Tensors, suffix: str) -> None:
    for name, tensor in tensors.items():
        if name.endswith(suffix):
            tensors[name] = tensor.reshape(tensor.shape[0], tensor.shape[2])
