"""The compiled model: all that a model file says, checked and finalized, for no batch size in particular."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import nntrainer_cli.layers  # noqa: F401  (adds the built-in types to LAYERS)
from nntrainer_cli.compiler.idle_keys import warn_of_idle_keys
from nntrainer_cli.config.model_file import ModelFile
from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.config.values import Dims
from nntrainer_cli.data import DataSections, Preprocessing, Signature
from nntrainer_cli.data.dataset import SentenceSettings, TextSettings
from nntrainer_cli.errors import InputError, quietly, warn
from nntrainer_cli.graph.backbone import ExternalReader
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.ops.embedding import MAX_VOCABULARY, ToIndices
from nntrainer_cli.optimizers.rates import RateSchedule, rate_schedule
from nntrainer_cli.optimizers.rules import OPTIMIZERS, Optimizer
from nntrainer_cli.system import overheads
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.tasks.head import Head, LabelSource
from nntrainer_cli.tasks.monitor import MonitoredMetric, find_monitored
from nntrainer_cli.tasks.registry import bind_output_task, bind_task, resolve_task
from nntrainer_cli.tasks.task import Task


@dataclass(frozen=True, eq=False)
class CompiledModel:
    """It holds no values and has touched no data. Nothing changes it, or its graph, once it is made."""

    file: ModelFile
    graph: NetworkGraph
    signature: Signature
    data: DataSections
    optimizer: Optimizer | None
    rate_schedule: RateSchedule | None
    #: One for each label, as far as the model file decides it.
    tasks: tuple[Task, ...]
    monitored: MonitoredMetric | None

    @property
    def settings(self) -> ModelSettings:
        return self.file.settings

    def bind_tasks(self, preprocessing: Preprocessing, datasets: Sequence[LabelSource] = ()) -> list[Task]:
        """Return each label's task for training or evaluating on `datasets`."""
        return [bind_task(task.head, preprocessing, datasets) for task in self.tasks]

    def bind_output_tasks(self, preprocessing: Preprocessing) -> list[Task]:
        """Return each output's task for inference. Without labels, `preprocessing` describes the first output."""
        heads = {task.head.node: task.head for task in self.tasks}
        return [
            bind_output_task(
                heads.get(node) or Head(node.name, index, node, "none", self.data),
                preprocessing if node in heads or not (heads or index) else Preprocessing(),
            )
            for index, node in enumerate(self.graph.outputs)
        ]

    def estimate_task_memory(self) -> MemoryOverhead:
        """For calibrating, evaluating or decoding a batch."""
        return MemoryOverhead(
            "scores", sum(task.estimate_memory(self.settings.batch_size) for task in self.tasks)
        )

    def estimate_metric_memory(self) -> MemoryOverhead:
        """For the metrics of `eval`. Those of the first of several heads are reported twice."""
        sizes = [sum(metric.estimate_memory() for metric in task.create_metrics()) for task in self.tasks]
        return MemoryOverhead("scores", sum(sizes) + (sizes[0] if len(sizes) > 1 else 0))

    def overhead(self) -> MemoryOverhead:
        """For the objects that describe the layers, and for a data section's long lists."""
        characters = sum(
            len(entry.text) for section in self.file.data.values() for entry in section.entries.values()
        )
        return MemoryOverhead(
            "schedules",
            overheads.BYTES_PER_LAYER * len(self.file.layers)
            + overheads.BYTES_PER_GRAPH_NODE * len(self.graph.nodes)
            + overheads.BYTES_PER_DATA_KEY_CHARACTER * characters,
        )

    def backbone_overheads(self) -> list[MemoryOverhead]:
        """For converting models of other formats, and for reading their weights."""
        models = {each.path: each.external for each in self.graph.pretrained if each.external}
        return [overhead for model in models.values() for overhead in model.memory_overheads]

    def require_text_settings(self, message: str) -> TextSettings:
        """Return the settings of a language model. For any other model, raise InputError with `message`."""
        if self.signature.text is None:
            raise InputError(f"{self.file.path}: {message}")
        return self.signature.text

    def why_untrainable(self) -> str | None:
        if self.graph.has_int8_layers and not any(
            node.layer.learns_without_gradients or any(weight.trainable for weight in node.weights.values())
            for node in self.graph.nodes
        ):
            return (
                "int8 layers are frozen, and no float32 layer after them trains; run 'nntrainer quantize' on the "
                "float32 model with --epochs or --float-head, or set 'lora_rank' in [Model]"
            )
        if not self.graph.labels:
            return "there is no loss to train on; set 'loss' in [Model], or end the model with a loss layer"
        if not self.optimizer and any(weight.trainable for weight in self.graph.weights.values()):
            return "training needs an [Optimizer] section, such as one with 'type = adam'"
        return None

    @property
    def caches_features(self) -> bool:
        """A batch's packed tokens belong to no one sample, so there is nothing to cache while their layers train."""
        return self.settings.cache_features and not self.graph.trains_on_tokens

    def ending_at_features(self) -> CompiledModel:
        """The same model, for inferring what its head reads."""
        from nntrainer_cli.graph.embeddings import find_embedding_layers

        graph = copy.copy(self.graph)
        graph.outputs = find_embedding_layers(graph)
        if (sentences := _sentence_settings(graph)) == self.signature.sentences:
            return replace(self, graph=graph)
        signature = replace(self.signature, sentences=sentences)
        with quietly():
            return replace(
                self, graph=graph, signature=signature, data=DataSections(self.file.data, signature)
            )

    def resized(self, input_dims: Mapping[str, Dims]) -> CompiledModel:
        """The same model for other input shapes. Raises InputError if a weight would change its shape."""
        graph = copy.deepcopy(self.graph)
        with quietly():
            graph.finalize(input_dims)
            signature = _signature(graph)
            data = DataSections(self.file.data, signature)
        for name, weight in graph.weights.items():
            before = self.graph.weights[name].shape if name in self.graph.weights else None
            if weight.shape != before:
                raise InputError(f"the weight '{name}' would go from shape {before} to {weight.shape}")
        return replace(self, graph=graph, signature=signature, data=data, tasks=_resolve_tasks(graph, data))


def compile_model(file: ModelFile, read_external: ExternalReader | None = None) -> CompiledModel:
    """For a user's model file, call `interchange.backbones.compile_with_backbones`, which has `read_external`."""
    graph = NetworkGraph(file, read_external)
    optimizer = OPTIMIZERS.create(file.optimizer, "adam") if file.optimizer else None
    rates = rate_schedule(optimizer, file.scheduler) if optimizer else None
    graph.finalize()
    signature = _signature(graph)
    data = DataSections(file.data, signature)
    decayed = next((weight for weight in graph.weights.values() if weight.trainable and weight.decay), None)
    if optimizer and not optimizer.applies_layer_decay and decayed:
        warn(graph.by_name[decayed.owner].layer.about(None, "adamw skips layers' decay keys; it has its own"))
    warn_of_idle_keys(file, graph)
    tasks = _resolve_tasks(graph, data)
    monitored = find_monitored(tasks, file.settings)
    return CompiledModel(file, graph, signature, data, optimizer, rates, tasks, monitored)


def _resolve_tasks(graph: NetworkGraph, data: DataSections) -> tuple[Task, ...]:
    return tuple(
        resolve_task(Head(name, index, node, graph.input_activation(node), data))
        for index, (name, node) in enumerate(zip(data.signature.head_names(), graph.labels, strict=True))
    )


def _signature(graph: NetworkGraph) -> Signature:
    indices, parts = graph.index_inputs(), {}
    looks_up = any(
        isinstance(use, ToIndices) for n in graph.nodes for uses in n.index_uses for use in uses or ()
    )
    if looks_up and len(indices) < len(graph.inputs):
        from nntrainer_cli.graph.index_parts import index_parts

        parts = {name: found for name, found in index_parts(graph).items() if name not in indices}
    return Signature(
        {node.name: node.model_input_dims for node in graph.inputs if node.model_input_dims},
        {node.name: node.label_dims for node in graph.labels},
        graph.classifies,
        indices,
        frozenset(n.name for n in graph.labels if n.layer.takes_class_ids and n.output_dims[0].width > 1),
        {node.name: graph.names_of(node) for node in graph.labels},
        {node.name: node.head for node in graph.labels},
        parts,
        text=_text_settings(graph, indices) if graph.rows_are_tokens else None,
        sentences=_sentence_settings(graph),
        pixel_labels=frozenset(node.name for node in graph.labels if node.layer.labels_pixels),
        box_labels={
            node.name: node.input_dims[0].channel for node in graph.labels if node.layer.labels_boxes
        },
        token_labels=frozenset(node.name for node in graph.labels if node.layer.labels_tokens),
        partial_labels=frozenset(node.name for node in graph.labels if node.layer.skips_missing_labels),
        rounds_inputs=graph.has_int8_layers,
        sample_rate=next(filter(None, (node.layer.get_sample_rate() for node in graph.nodes)), None),
    )


def _sentence_settings(graph: NetworkGraph) -> SentenceSettings | None:
    """Without a tokenizer, a `text_input` takes only token ids."""
    if not ((stream := graph.text_stream) and graph.settings.tokenizer):
        return None
    uses = (use for name in stream.members for each in graph.by_name[name].index_uses for use in each or ())
    vocabulary = min((use.limit for use in uses if isinstance(use, ToIndices)), default=MAX_VOCABULARY)
    return SentenceSettings(
        stream.entry.name,
        graph.settings.tokenizer,
        stream.separator[1] if stream.separator else vocabulary,
        stream.padding,
        stream.separator,
        stream.count_selected_texts(graph.nodes, graph.outputs),
        any(node.layer.takes_text_ids for node in graph.labels),
    )


def _text_settings(graph: NetworkGraph, indices: Mapping[str, ToIndices]) -> TextSettings:
    settings, entry, head = graph.settings, graph.inputs[0], graph.labels[0]
    if (
        len(graph.inputs) > 1
        or len(graph.labels) > 1
        or entry.model_input_dims != (1, 1, 1)
        or entry.name not in indices
    ):
        raise entry.layer.error(
            "input_shape",
            "a language model has one loss, and one input of shape 1:1:1, which an embedding reads",
        )
    if (vocabulary := head.output_dims[0].width) != indices[entry.name].limit:
        raise head.layer.error("vocabulary", f"the embedding has {indices[entry.name].limit} tokens")
    if not settings.tokenizer:
        raise settings.error(
            None, "a language model needs the key 'tokenizer', a directory with tokenizer.json"
        )
    if settings.cache_features:
        raise settings.error("cache_features", "is not for language models")
    if (has_pairs := settings.objective == "dpo") and not graph.pretrained:
        raise settings.error("objective", "needs pretrained 'weights' in [Model], which are its reference")
    return TextSettings(settings.tokenizer, vocabulary, settings.max_length, has_pairs)
