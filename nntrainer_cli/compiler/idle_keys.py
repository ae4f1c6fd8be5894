"""Warnings about keys that are valid, and that have no effect in this model."""

from collections.abc import Iterator

from nntrainer_cli.config.model_file import ModelFile
from nntrainer_cli.config.properties import Configurable
from nntrainer_cli.errors import warn
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.graph.node import LayerNode

#: A key, whether it is idle if it is written, and why.
Rule = tuple[str, object, str]


def _of_model(file: ModelFile, graph: NetworkGraph) -> Iterator[Rule]:
    model = file.settings
    yield "early_stopping_min_delta", not model.early_stopping_patience, "without 'early_stopping_patience'"
    is_unused = model.micro_batch_statistics and not model.micro_batch
    yield "micro_batch_statistics", is_unused, "without 'micro_batch'"
    for key in ("lora_alpha", "lora_targets"):
        yield key, not model.lora_rank, "without 'lora_rank'"
    yield "objective", not graph.rows_are_tokens, "without a next_token layer"
    for key in ("beta", "reference_weights"):
        yield key, model.objective != "dpo", "without 'objective = dpo'"
    stream = graph.text_stream
    for key in ("tokenizer", "max_length"):
        yield key, not (graph.rows_are_tokens or stream), "without a text_input or a next_token layer"
    has_own_shape = stream and stream.entry.model_input_dims != (1, stream.entry.text_count, model.max_length)
    yield "max_length", has_own_shape, "beside the text_input's own shape"
    cannot_cache = model.cache_features and graph.trains_on_tokens
    yield "cache_features", cannot_cache, "while layers before the token_pooling train"
    yield "fsu_path", not model.given("fsu"), "without 'fsu = true'"
    has_fp16 = model.model_tensor_type[1] == "FP16"
    yield "loss_scale", model.loss_scale != 1 and not has_fp16, "without FP16 activations"
    loss, written = (model.loss or "none").lower(), [node for node in graph.labels if not node.origin]
    differs = loss != "none" and not any(node.type.startswith(loss) for node in written)
    yield "loss", differs and len(written) == len(graph.labels), "where every end has a loss layer; remove it"


def _of_layer(node: LayerNode, file: ModelFile) -> Iterator[Rule]:
    layer = node.layer
    regularizer, no_bias = getattr(layer, "weight_regularizer", ""), getattr(layer, "disable_bias", False)
    yield "weight_regularizer_constant", regularizer == "none", "without 'weight_regularizer = l2norm'"
    for key, default in (("bias_decay", 0), ("bias_initializer", "zeros")):
        yield key, no_bias and getattr(layer, key, default) != default, "with 'disable_bias'"
    yield "flatten", layer.flatten and layer.distribute, "with 'distribute'; add a flatten layer"
    yield "weight_dtype", not node.weights, "on a layer without weights"
    yield "loss_scale", layer.loss_scale != file.settings.loss_scale, "on a layer; set it in [Model]"
    is_overridden = file.settings.clip_grad_by_norm not in (None, layer.clip_grad_by_norm)
    yield "clip_grad_by_norm", is_overridden, "beside the one in [Model]; keep one"


def _warn(owner: Configurable, rules: Iterator[Rule]) -> None:
    for key, idle, cause in rules:
        if idle and owner.given(key):
            warn(owner.about(key, f"no effect {cause}"))


def warn_of_idle_keys(file: ModelFile, graph: NetworkGraph) -> None:
    _warn(file.settings, _of_model(file, graph))
    for node in graph.nodes:
        _warn(node.layer, _of_layer(node, file))
    if file.scheduler and not file.optimizer:
        warn(file.scheduler.about(None, "no effect without an [Optimizer] section"))
