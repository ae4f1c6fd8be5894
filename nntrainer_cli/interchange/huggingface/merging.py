"""An imported model on its way out again: its config, and its tensors with the adapters added in."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.atomic import remove_file, transaction
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.interchange.export import ExportRequest, ExportResult
from nntrainer_cli.interchange.huggingface.directory import read_config
from nntrainer_cli.interchange.huggingface.family import Config, family_of
from nntrainer_cli.interchange.huggingface.tensors import by_tensor
from nntrainer_cli.interchange.ir.result import compile_sections
from nntrainer_cli.interchange.ir.tensors import ExternalTensor
from nntrainer_cli.jobs.persistence.previous import retire_weights
from nntrainer_cli.layers.dense import LoraLayer
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.quantization.types import QUANTIZATION_TYPES

#: The keys of the families' layers that bear on what a model computes, and that its tensors do not show.
_DECIDING = """
    activation axis epsilon factor key_heads key_width num_heads scale softcap window
    gate_activation normalize_top_k top_k
    rope_theta rope_width rope_fraction rope_factor rope_bands rope_ramp rope_divisors rope_long_divisors
    rope_short_length rope_amplitude rope_query_growth
"""


def _are_close(first: Any, second: Any) -> bool:
    """GGUF stores real numbers in float32."""
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        return all(map(_are_close, first, second, strict=True))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6)
    return bool(first == second)


def compare_layers(node: LayerNode, other: LayerNode, passed_over: Sequence[str] = ()) -> str | None:
    """Return the first property in which the two compute differently, apart from those `passed_over`."""

    def get_metadata(node: LayerNode) -> dict[str, Any]:
        keys = {key: getattr(node.layer, key, None) for key in _DECIDING.split()}
        shapes = {role: w.shape for role, w in node.weights.items() if w.saved and not w.is_adapter}
        own = {"type": node.type, "input_layers": node.inputs, "shared_from": node.scope, "size": shapes}
        return own | keys

    ours, theirs = get_metadata(node), get_metadata(other)
    return next(
        (key for key in ours if key not in passed_over and not _are_close(ours[key], theirs[key])), None
    )


def difference(graph: NetworkGraph, config: Config, passed_over: Sequence[str] = ()) -> str | None:
    """The first thing, in words, in which a graph computes otherwise than the model of a config."""
    sections = family_of(config).describe(config)
    sections["Model"]["max_length"] = 2
    other = compile_sections(sections, config.origin).graph
    for name in dict.fromkeys((*graph.by_name, *other.by_name)):
        if name not in graph.by_name or name not in other.by_name:
            return f"the layer [{name}]"
        if key := compare_layers(graph.by_name[name], other.by_name[name], passed_over):
            return f"the {key} of [{name}]"
    return None


class MergedWeights:
    """The model of an export request, with a source for each weight."""

    def __init__(self, request: ExportRequest) -> None:
        self.request, self.model, self.graph = request, request.model, request.model.graph
        self.sources = request.read_weights()[0]

    @cached_property
    def adapted(self) -> dict[str, LoraLayer]:
        layers = {node.name: node.layer for node in self.graph.nodes}
        return {name: each for name, each in layers.items() if isinstance(each, LoraLayer) and each.lora_rank}

    def _external(self, weight: Weight) -> ExternalTensor:
        return ExternalTensor(weight.shape, self.sources[weight.name])

    def _read_factors(self, layer: str) -> tuple[Array, Array]:
        """Return A [matrices, rank, in] and B [matrices, out, rank]."""
        weights, count = self.graph.by_name[layer].weights, self.adapted[layer].matrix_count
        a, b = (self._external(weights[role]).whole() for role in ("loraA", "loraB"))
        return a.reshape(count, -1, a.shape[1]), np.ascontiguousarray(b.reshape(count, -1, b.shape[1]).mT)

    def factors(self, layer: str) -> tuple[Array, Array]:
        """As PEFT has them: A [matrices * rank, in] and B [out, rank * matrices]."""
        a, b = self._read_factors(layer)
        return a.reshape(-1, a.shape[2]), np.ascontiguousarray(b.transpose(1, 2, 0)).reshape(b.shape[1], -1)

    def tensors(self) -> dict[str, tuple[Weight, ExternalTensor]]:
        """By the checkpoint's names, each with its first weight. Nothing is read yet."""
        found = {}
        for name, slices in by_tensor(self.graph).items():
            tensor, first = self._join_slices(slices), slices[0]
            merges = first.role.partition(".")[0] == "weight" and first.owner in self.adapted
            found[name] = first, self._merged(tensor, first.owner) if merges else tensor
        return found

    def _join_slices(self, slices: Iterable[Weight]) -> ExternalTensor:
        return ExternalTensor.concatenate(list(map(self._external, slices)))

    def _merged(self, base: ExternalTensor, layer: str) -> ExternalTensor:
        adapter = self.adapted[layer]
        height, width = base.shape[0] // adapter.matrix_count, base.shape[1]

        def merge_matrix(first_row: int, a: Array, b: Array) -> ExternalTensor:
            def read_values(start: int, count: int) -> Array:
                correction = b[start // width : -(-(start + count) // width)] @ a
                selected = correction.reshape(-1)[start % width :][:count]
                merged: Array = base.source(first_row * width + start, count) + adapter.lora_scale * selected
                return merged

            return ExternalTensor((height, width), read_values)

        first_rows = range(0, base.shape[0], height)
        return ExternalTensor.concatenate(
            list(map(merge_matrix, first_rows, *self._read_factors(layer), strict=True))
        )

    def cost_of_rounding(self, storage: str | None) -> str:
        """A note for a type so coarse that it blurs the adapter, from the first rows of each adapted matrix."""
        if not (storage and QUANTIZATION_TYPES[storage].is_quantized and self.adapted):
            return ""
        error = change = 0.0
        groups = by_tensor(self.graph)
        for layer in self.adapted:
            base = self._join_slices(groups[f"{layer}.weight"])
            count = min(8, base.shape[0]) * base.shape[1]
            merged, encoding = self._merged(base, layer).source(0, count), Encoding(storage, (count,))
            stored = encoding.over(np.concatenate(list(encoding.encode([merged].copy, layer)[1])))(0, count)
            error += float(np.sum((stored - merged) ** 2))
            change += float(np.sum((merged - base.source(0, count)) ** 2))
        if not change:
            return ""
        return (
            f"rounding to {storage} moves the weights {(error / change) ** 0.5:.2g} times as far as the adapter does; "
            "compare the answers with those of an export without --quantize"
        )


class Outgoing(MergedWeights):
    """A language model, with its tokenizer and config."""

    def __init__(self, request: ExportRequest) -> None:
        super().__init__(request)
        text = self.model.require_text_settings("this format is for language models")
        self.directory, self.vocabulary_size = text.tokenizer, text.vocabulary
        self.tokenizer = Tokenizer(self.directory, self.vocabulary_size)
        self.config = read_config(self.directory)
        self.family = family_of(self.config)
        if changed := difference(self.graph, self.config):
            raise InputError(
                f"{self.model.file.path}: {changed} is not as in {self.config.origin}, which other programs go by"
            )


def export_language_model(
    write: Callable[..., str | None], file_names: Sequence[str], request: ExportRequest, **options: Any
) -> ExportResult:
    """Call `write(Outgoing, **options)` in one transaction. It may return advice for the user.

    `file_names` are those of an output directory, the weights first. Without any, the output is one file.
    """
    request = request.resolve_weights()
    targets = [request.output / name for name in file_names] or [request.output]
    request.reserve_targets(targets)
    model = Outgoing(request)
    with transaction():
        advice = write(model, **options) or ""
        retire_weights(targets[0])
        for path in targets[1:]:  # those of an earlier export that this one did not write
            remove_file(path)
    return ExportResult(sum(path.stat().st_size for path in targets if path.exists()), advice)
