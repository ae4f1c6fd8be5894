"""The compiled graph: its order, its inputs, labels and outputs, and the weights that it needs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nntrainer_cli.config.limits import MAX_CONNECTIONS, MAX_ELEMENTS
from nntrainer_cli.config.model_file import ModelFile
from nntrainer_cli.config.values import Connection, Dims
from nntrainer_cli.errors import InputError, suggest, warn
from nntrainer_cli.graph import rewrites
from nntrainer_cli.graph.backbone import ExternalReader, NodeReader, freeze_by_name, whole_model
from nntrainer_cli.graph.context import InitContext, RunContext, Tokens
from nntrainer_cli.graph.node import HeadKind, LayerNode
from nntrainer_cli.graph.order import check_connections, sort_nodes
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.graph.weight_types import is_constant
from nntrainer_cli.ops.embedding import Lookup, ToIndices
from nntrainer_cli.ops.kernel import Trace
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import INDEX, Shape, Spec, Tensor

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from nntrainer_cli.graph.text_stream import TextStream

_AFTER_HEAD = ("activation", "log_softmax", "clip", "flatten")


@dataclass
class Forward:
    """What tracing the graph gives besides the calls."""

    inputs: list[Tensor]
    labels: list[Tensor]
    values: dict[str, tuple[Tensor, ...]]  # the outputs of each node
    losses: list[tuple[Tensor, float]]
    targets: dict[str, Tensor]  # each label as its node sees it
    loss_spans: dict[str, slice]  # the losses that each node added


class NetworkGraph:
    """Construction compiles: rewrites and sorts. `finalize` then finds shapes and weights, for no batch size."""

    def __init__(self, file: ModelFile, read_external: ExternalReader | None = None) -> None:
        self.settings = settings = file.settings
        self.read_external = read_external
        self._optimises = file.optimizer is not None
        reader = NodeReader(file.path, read_external)
        nodes = reader.read(file.layers)
        self.pretrained, self.backbone_files = reader.pretrained, reader.backbone_files
        check_connections(nodes)
        sort_nodes(nodes)  # a cycle is shown in the names that the user wrote
        _check_sharing(nodes)
        if settings.weights:
            self.pretrained.append(whole_model(file.path, settings, nodes))
        apart = [each for each in self.pretrained if each.settings.keep_apart]
        if len(apart) > 1:
            raise apart[0].settings.error("keep_apart", "is for one backbone, without 'weights' in [Model]")
        #: The one whose frozen weights saved files leave out.
        self.base = apart[0] if apart else None
        if settings.lora_rank:
            from nntrainer_cli.graph.adapters import add_adapters

            add_adapters(nodes, settings)
        freeze_by_name(nodes, settings, settings.freeze, settings.unfreeze)
        nodes = rewrites.add_activations(rewrites.add_flattens(rewrites.add_multiouts(nodes)))
        #: In the order of the node list, before [Model] `loss` is applied: what an export writes.
        self.written = nodes
        nodes, self.outputs = rewrites.add_losses(nodes, settings)
        rewrites.spread_model_keys(nodes, settings)
        #: In sorted order.
        self.nodes = sort_nodes(nodes)
        self.by_name = {node.name: node for node in self.nodes}
        is_language_model = any(node.layer.predicts_tokens for node in self.nodes)
        #: What `compute_type = INT8` means: a language model quantizes its activations as it multiplies them, and any
        #: other model computes the layers that have a `quantization` key in integers.
        self.has_dynamic_int8 = settings.compute_type == "INT8" and is_language_model
        self.has_int8_layers = settings.compute_type == "INT8" and not is_language_model
        if settings.uses_quantization:
            from nntrainer_cli.graph import int8

            int8.check_int8_keys(self.nodes, settings)
            if self.has_int8_layers:
                int8.freeze_int8_body(self.nodes)
        input_names = [source.name for source in settings.input_layers]
        self.inputs = self._arrange(
            [n for n in self.nodes if n.model_input_dims], input_names, "input_layers"
        )
        self.labels = self._arrange(
            [n for n in self.nodes if n.layer.takes_label], settings.label_layers, "label_layers"
        )
        if not self.inputs:
            raise InputError(
                "the model has no input; give its first layer an 'input_shape'", location=file.path
            )
        #: Whether each row of a batch is one token of several packed texts, and not a sample.
        self.rows_are_tokens = any(node.layer.predicts_tokens for node in self.labels)
        self.text_stream: TextStream | None = None
        if any(node.layer.takes_text or node.layer.get_text_index() is not None for node in self.nodes):
            from nntrainer_cli.graph.text_stream import find_stream

            self.text_stream = find_stream(self.nodes, settings.max_length)
        #: By name, in the sorted order of their first users. Empty until `finalize`.
        self.weights: dict[str, Weight] = {}

    def _arrange(self, members: list[LayerNode], names: Sequence[str], key: str) -> list[LayerNode]:
        """`members` in the order that a key of [Model] gives, which must then name each once."""
        if not names:
            return members
        known = {node.origin: node for node in members if node.origin} | {node.name: node for node in members}
        listed = ", ".join(node.name for node in members)
        for name in names:
            if name not in known:
                raise self.settings.error(
                    key, f"'{name}' is not one of the model's {key[:5]}s, which are: {listed}"
                )
        arranged = [known[name] for name in names]
        if Counter(arranged) != Counter(members):
            raise self.settings.error(key, f"must name each of these exactly once: {listed}")
        return arranged

    @property
    def classifies(self) -> bool:
        """Whether the first label is of classes."""
        return bool(self.labels) and self.labels[0].head != "values"

    def find_label_output(self) -> int | None:
        """Return the index, among all output tensors, of the first label's; None if it is no output.

        Without labels it is 0.
        """
        owners = [node for node in self.outputs for _ in node.output_dims]
        node = (self.labels or self.outputs)[0]
        return owners.index(node) if node in owners else None

    @property
    def trains_on_tokens(self) -> bool:
        """Whether a layer between a `text_input` and its pooling trains."""
        members = self.text_stream.members if self.text_stream else ()
        return any(weight.trainable for name in members for weight in self.by_name[name].weights.values())

    def is_fully_pretrained(self) -> bool:
        """Whether backbones bring the weights of every layer."""
        pretrained = {node.name for backbone in self.pretrained for node in backbone.nodes.values()}
        return all(weight.owner in pretrained for weight in self.weights.values() if weight.saved)

    def weights_in_base(self) -> set[str]:
        """Those that come from the file of `base`, and that training never changes."""
        nodes = self.base.nodes.values() if self.base else ()
        return {weight.name for node in nodes for weight in node.weights.values() if is_constant(weight)}

    def features(self) -> LayerNode:
        """What the first head reads, if that is a dense layer. Otherwise the first output.

        A convolution of one pixel counts as one if a softmax follows, which is how MobileNets end.
        """
        last, has_softmax = self.outputs[0], False
        if last.layer.compares_inputs:
            return self.by_name[last.inputs[0].name]
        while last.inputs and (last.layer.takes_label or last.type in _AFTER_HEAD):
            has_softmax |= last.layer.activation == "softmax"
            last = self.by_name[last.inputs[0].name]
        is_like_dense = last.type == "conv2d" and last.input_dims[0][1:] == (1, 1) and has_softmax
        has_head = (last.layer.is_dense or is_like_dense) and bool(last.inputs)
        last = self.by_name[last.inputs[0].name] if has_head else self.outputs[0]
        while last.type == "dropout":
            last = self.by_name[last.inputs[0].name]
        return last

    def input_activation(self, node: LayerNode) -> str:
        """The function that the node's first input has just been through."""
        source = self.by_name[node.inputs[0].name].layer if node.inputs else None
        return source.activation if source and source.owns_activation else "none"

    def _head(self, node: LayerNode) -> HeadKind:
        activation, dims = self.input_activation(node), node.output_dims[0]
        if not node.layer.classifies(activation, dims):
            return "values"
        return "sigmoid" if dims.width > 1 and node.layer.gives_probabilities(activation) else "classes"

    def external_weights(self) -> set[str]:
        """Those of `.tflite` backbones."""
        return {weight.name for node in self.nodes if node.is_external for weight in node.weights.values()}

    def names_of(self, node: LayerNode) -> tuple[str, ...]:
        """What a user may call an input or a label, best first: a loss also goes by the layer that it reads."""
        names = [node.origin or node.name, node.name]
        if node.layer.takes_label and node.inputs:
            source = self.by_name[node.inputs[0].name]
            names.append(source.origin or source.name)
        return tuple(dict.fromkeys(names))

    def finalize(self, input_dims: Mapping[str, Dims] | None = None) -> None:
        """Show each layer its input shapes. `input_dims` replaces the shapes of some model inputs."""
        for name, dims in (input_dims or {}).items():
            self.by_name[name].model_input_dims = dims
        used: Counter[str] = Counter()
        for node in self.nodes:
            for source in node.inputs:
                if source.output >= MAX_CONNECTIONS:
                    raise node.layer.error("input_layers", f"a layer has at most {MAX_CONNECTIONS} outputs")
                used[source.name] = max(used[source.name], source.output + 1)
        self.weights, max_length = {}, self.settings.max_length if self.rows_are_tokens else None
        for node in self.nodes:
            node.input_dims = self._input_dims(node, check=input_dims is None)
            context = InitContext(_rows(node), used[node.name], max_length=max_length)
            node.layer.finalize(context)
            node.weights = {role: self._file(node, weight) for role, weight in context.weights.items()}
            _trace_one_sample(node)
        if self.text_stream:
            self.text_stream.check_layers(self.nodes, self.outputs)
        for node in self.nodes:
            self._check_shared(node)
        for node in self.labels:
            node.head = self._head(node)
        if any(node.layer.moves_pixels for node in self.nodes):
            from nntrainer_cli.graph.moved_labels import find_movers

            find_movers(self.nodes)
        if self.has_dynamic_int8:
            from nntrainer_cli.graph.int8 import require_block_weights

            require_block_weights(self)
        elif self.settings.uses_quantization:
            from nntrainer_cli.graph.int8 import mark_int8_weights, mark_rounded_weights

            (mark_int8_weights if self.has_int8_layers else mark_rounded_weights)(self)

    def _check_shared(self, node: LayerNode) -> None:
        """Weights are shared by role, so layers of unlike kinds would have nothing in common, or a bias alone."""
        if node.scope == node.name or not node.weights:
            return
        named, weight = self.by_name.get(node.scope), next(iter(node.weights.values()))
        if len(weight.users) == 1 or (named and named.scope == node.scope and named.name not in weight.users):
            other = named or next(n for n in self.nodes if n.scope == node.scope and n is not node)
            raise node.layer.error(
                "shared_from",
                f"would share nothing: '{other.name}' ({other.type}) has no '{weight.role}'; name a layer of this kind",
            )

    def index_inputs(self) -> dict[str, ToIndices]:
        """The model inputs that are only ever used as indices, each with the use that has the lowest limit."""
        found: dict[str, ToIndices] = {}
        uses: defaultdict[Connection, list[ToIndices | None]] = defaultdict(list)
        ends = set(self.outputs)
        for node in reversed(self.nodes):
            for position, own in enumerate(node.index_uses):
                reached: list[ToIndices | None] = [None] if own is None else []
                for use in own or ():
                    if isinstance(use, ToIndices):
                        reached.append(use)
                    else:
                        reached += [None] if node in ends else uses[Connection(node.name, use)]
                if not node.model_input_dims:
                    uses[node.inputs[position]] += dict.fromkeys(reached)
                elif reached and all(reached):
                    found[node.name] = min(filter(None, reached), key=lambda use: use.limit)
        return found

    def _input_dims(self, node: LayerNode, check: bool) -> tuple[Dims, ...]:
        if node.model_input_dims:
            if node.text_count > 1:
                return (node.model_input_dims._replace(height=1),)
            if node.layer.arity[1]:
                return (node.model_input_dims,)
            warn(node.layer.about("input_shape", "adds a model input that nothing reads, as in NNTrainer"))
            return ()
        dims = []
        for source in node.inputs:
            outputs = self.by_name[source.name].output_dims
            if source.output >= len(outputs):
                raise node.layer.error(
                    "input_layers", f"reads {source}, but that layer has {len(outputs)} output(s)"
                )
            dims.append(outputs[source.output])
        if check and node.layer.input_shape and list(node.layer.input_shape) != dims:
            raise node.layer.error("input_shape", f"the layer receives {', '.join(map(str, dims))}")
        return tuple(dims)

    def _file(self, node: LayerNode, weight: Weight) -> Weight:
        """Enter a requested weight under the node's scope, or find it there."""
        layer = node.layer
        if weight.size > MAX_ELEMENTS:
            raise layer.error(
                None, f"'{weight.name}' would have {weight.size} values; the limit is {MAX_ELEMENTS}"
            )
        trains = weight.trainable and layer.trainable
        weight.name = f"{node.scope}:{weight.name}"
        filed = self.weights.setdefault(weight.name, weight)
        if filed is weight:
            weight.trainable = False
            weight.storage = layer.weight_dtype or self.settings.model_tensor_type[0 if layer.packed else 1]
        elif (filed.shape, filed.is_filter) != (weight.shape, weight.is_filter):
            raise layer.error(
                "shared_from",
                f"'{weight.role}' has shape {weight.shape} here and {filed.shape} in '{filed.owner}'",
            )
        if trains and not filed.trainable:
            model_clip = self.settings.clip_grad_by_norm
            clip = layer.clip_grad_by_norm if model_clip is None else model_clip
            filed.trainable, filed.l2norm, filed.decay = True, weight.l2norm, weight.decay
            filed.clip = clip if clip and clip > 1e-6 else 0.0
            if filed.storage == "BF16" and self._optimises:  # most updates are below its precision
                filed.storage = "FP32"
        filed.users[node.name] = trains
        return filed

    def trace(
        self,
        trace: Trace,
        batch_size: int,
        training: bool,
        dtype: DTypeLike,
        tensor_of: Callable[[Weight], Tensor],
        whole_inputs: Collection[str] = (),
        whole_labels: Collection[str] = (),
        tokens: Tokens | None = None,
        tokens_per_row: int = 0,
        shared_batch_size: int = 0,
    ) -> Forward:
        """Record the forward calls of one batch. The named inputs are indices, the named labels class ids.

        With `tokens_per_row`, the texts of a `text_input` have at most so many tokens on average.
        """

        def feed(node: LayerNode, kind: str, dims: Dims | None) -> Tensor:
            assert dims is not None
            spec = Spec((batch_size, *dims), dtype)
            if node.name in (whole_inputs if kind == "input" else whole_labels):
                spec = Spec(spec.shape if kind == "input" else (*spec.shape[:3], 1), INDEX)
            return Tensor.new(f"{node.name}:{kind}", "input" if kind == "input" else "label", spec, node.name)

        inputs = {node: feed(node, "input", node.model_input_dims) for node in self.inputs}
        labels = {node: feed(node, "label", node.label_dims) for node in self.labels}
        forward = Forward(list(inputs.values()), list(labels.values()), {}, [], {}, {})
        contexts: dict[LayerNode, RunContext] = {}
        stream, packed = self.text_stream, None
        if stream:
            with trace.at(stream.entry.name, "forward"):
                inputs[stream.entry], packed = stream.lay_out(inputs[stream.entry], tokens_per_row, dtype)
        for node in self.nodes:
            arguments = [forward.values[name][output] for name, output in node.inputs]
            if node.model_input_dims and node.input_dims:
                arguments = [self._mark(trace, node, inputs[node], node.layer.input_quantization)]

            def label_for(shape: Shape, node: LayerNode = node) -> Tensor:
                return forward.targets[node.name].reshape(
                    *shape[:-1], 1 if node.name in whole_labels else shape[-1]
                )

            is_training = training and not node.always_infers
            contexts[node] = RunContext(
                node.name, is_training, batch_size, node.weights, tensor_of, label_for, forward.losses, tokens
            )
            contexts[node].batch_size *= node.text_count
            contexts[node].text_count, contexts[node].shared_batch_size = node.text_count, shared_batch_size
            if stream and node.name in stream.members:
                contexts[node].tokens = packed
            if tokens and tokens.last and node.layer.predicts_tokens:
                with trace.at(node.name, "forward"):
                    last = Lookup()(tokens.last, arguments[0].reshape(batch_size, -1), None)
                arguments, contexts[node].batch_size = [last.reshape(-1, 1, 1, last.shape[1])], last.shape[0]
            if node in labels:
                forward.targets[node.name] = labels[node]
            if node.moved_by:
                from nntrainer_cli.graph.moved_labels import moved_label

                forward.targets[node.name] = moved_label(
                    node,
                    labels[node],
                    lambda mover, label: mover.trace_forward(trace, contexts[mover], [label])[0],
                )
            first = len(forward.losses)
            output, *others = node.trace_forward(trace, contexts[node], arguments)
            forward.values[node.name] = self._mark(trace, node, output, node.quantization), *others
            forward.loss_spans[node.name] = slice(first, len(forward.losses))
        return forward

    def _mark(
        self, trace: Trace, node: LayerNode, x: Tensor, quantization: tuple[float, int] | None
    ) -> Tensor:
        """Pass `x` through `FakeQuantize`, if it has a `quantization` that the model uses. Indices stay exact."""
        if not (quantization and self.settings.uses_quantization) or x.dtype == INDEX:
            return x
        from nntrainer_cli.ops.int8 import FakeQuantize

        with trace.at(node.name, "forward"):
            return FakeQuantize(*quantization)(x)


def _check_sharing(nodes: list[LayerNode]) -> None:
    members = Counter(node.scope for node in nodes)
    by_name = {node.name: node for node in nodes}
    for node in nodes:
        if node.scope == node.name:
            continue
        named = by_name.get(node.scope)
        if named and named.scope != named.name and members[node.scope] == 1:
            raise node.layer.error("shared_from", f"that layer shares from '{named.scope}'; name that one")
        if members[node.scope] == 1:
            raise node.layer.error(
                "shared_from", f"no other layer has this name or tag; {suggest(node.scope, by_name)}"
            )


def _rows(node: LayerNode) -> tuple[Dims, ...]:
    """The input shapes as the layer sees them."""
    if not node.is_distributed:
        return node.input_dims
    if len(node.input_dims) != 1 or node.input_dims[0].channel != 1:
        received = ", ".join(map(str, node.input_dims))
        raise node.layer.error("distribute", f"needs one input of shape 1:T:W, not {received}")
    return (Dims(1, 1, node.input_dims[0].width),)


def _trace_one_sample(node: LayerNode) -> None:
    """Read the output shapes and the use of each input off a trace, so that no layer states them again."""
    inputs = [Tensor.new(node.name, "activation", Spec((1, *dims), np.float32)) for dims in node.input_dims]
    trace, outputs = node.trace_alone(inputs, batch_size=1, training=False)
    for y in outputs:
        if not 0 < y.size <= MAX_ELEMENTS:
            raise node.layer.error(
                None, f"its output would be {Dims(*y.shape[1:])}; the limit is {MAX_ELEMENTS} values"
            )
    node.output_dims = tuple(Dims(*y.shape[1:]) for y in outputs)
    readers = Schedule(trace, training=False).readers()

    def index_uses(x: Tensor) -> tuple[ToIndices | int, ...] | None:
        kernels = [call.kernel for call in readers[x.buffer] if isinstance(call.kernel, ToIndices)]
        passed_on = [index for index, y in enumerate(outputs) if y.buffer is x.buffer]
        if len(kernels) < len(readers[x.buffer]) or (passed_on and not node.layer.only_routes):
            return None
        return (*kernels, *passed_on)

    node.index_uses = tuple(map(index_uses, inputs))
