"""The part of a graph between a `text_input` and its pooling, which runs on a batch's tokens without the padding.

There a tensor [samples, 1, L, W] is a stream of samples * L rows, which the texts fill one after the other. L may be
any length up to the input's that has room for them all.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from nntrainer_cli.config.values import Dims
from nntrainer_cli.errors import InputError
from nntrainer_cli.graph.context import Tokens
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.graph.token_independence import check_token_independence
from nntrainer_cli.ops.embedding import MAX_VOCABULARY, as_indices
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.ops.text_layout import LayOut

_HINT = "put a token_pooling before it, with 'pooling = none' to keep a row for each token"


@dataclass(frozen=True)
class TextStream:
    entry: LayerNode
    padding: int
    #: The names of its layers, with the poolings that end it.
    members: frozenset[str]

    @property
    def separator(self) -> tuple[int, int] | None:
        """The entry's `separator_token` and `escape_token`, if it has them."""
        token_id, escape_id = (
            getattr(self.entry.layer, key, None) for key in ("separator_token", "escape_token")
        )
        return None if token_id is None or escape_id is None else (token_id, escape_id)

    def count_selected_texts(self, nodes: Sequence[LayerNode], outputs: Collection[LayerNode]) -> int:
        """Return how many texts of a pair `outputs` need; 0 without a `select_text`. `nodes` are sorted."""
        needed, count = {node.name for node in outputs}, self.entry.text_count - 1
        for node in reversed(nodes):
            if node.name in needed:
                needed.update(source.name for source in node.inputs)
                count = 2 if node.layer.get_text_index() else count
        return count

    def lay_out(self, texts: Tensor, length: int, dtype: DTypeLike) -> tuple[Tensor, Tokens]:
        """The tokens as a stream of `length` rows for each text, or of the input's if that is 0."""
        samples, width = texts.shape[0] * self.entry.text_count, texts.shape[3]
        texts = as_indices(texts, MAX_VOCABULARY, self.entry.layer.about(None, "out of range"))
        kernel = LayOut(self.padding, length or width, np.dtype(dtype).name)
        tokens, positions, reach, places, shares = kernel.emit(texts.reshape(samples, width))
        return tokens.reshape(samples, 1, 1, -1), Tokens(positions, reach=reach, places=places, shares=shares)

    def check_layers(self, nodes: Sequence[LayerNode], outputs: Collection[LayerNode]) -> None:
        """Reject a member that cannot run on the packed tokens. `nodes` are sorted and finalized."""
        id_sources, max_length = {self.entry.name}, self.entry.output_dims[0].width
        for node in (node for node in nodes if node.name in self.members and node.inputs):
            reads_ids = [source.name in id_sources for source in node.inputs]
            if node.layer.only_routes and all(reads_ids):
                id_sources.add(node.name)
            try:
                if not node.layer.reads_token_layout:
                    check_token_independence(node, reads_ids, max_length)
                elif node.layer.distribute:
                    raise InputError("'distribute' hides each token's text from it")
            except InputError as reason:
                raise _create_error(node, self.entry, str(reason)) from None
        for node in outputs:
            if node.name in self.members and not node.layer.pools_tokens:
                raise node.layer.error(
                    None,
                    f"the packed tokens of [{self.entry.name}] cannot be an output; end in a token_pooling",
                )


def _create_error(node: LayerNode, entry: LayerNode, reason: str) -> InputError:
    return node.layer.error(None, f"cannot work on the packed tokens of [{entry.name}]: {reason}; {_HINT}")


def _mark_paired_nodes(nodes: Sequence[LayerNode], entry: LayerNode) -> None:
    """Set the `text_count` of each node that a `select_text` depends on."""
    by_name = {node.name: node for node in nodes}
    for node in reversed(nodes):
        is_selector = node.layer.get_text_index() is not None
        if node.text_count > 1 and (is_selector or not (node.inputs or node is entry)):
            raise node.layer.error(
                None, f"comes before a select_text, so it must be part of [{entry.name}]'s encoder"
            )
        for source in node.inputs if is_selector or node.text_count > 1 else ():
            by_name[source.name].text_count = 2
    for node in nodes:
        paired = [source.name for source in node.inputs if by_name[source.name].text_count > 1]
        if paired and node.text_count == 1 and node.layer.get_text_index() is None:
            raise node.layer.error(
                "input_layers", f"'{paired[0]}' runs on both texts of a pair; read it through a select_text"
            )


def find_stream(nodes: Sequence[LayerNode], max_length: int) -> TextStream:
    """`nodes` are sorted. It also gives the input its shape."""
    if not (entries := [node for node in nodes if node.layer.takes_text]):
        selector = next(node for node in nodes if node.layer.get_text_index() is not None)
        raise selector.layer.error("type", "needs a text_input before it")
    entry, *others = entries
    layer = entry.layer
    if others or entry.inputs:
        raise (others or [entry])[0].layer.error(
            "type", "a model may have one text_input, which reads no layer"
        )
    _mark_paired_nodes(nodes, entry)
    if not layer.given("input_shape") and entry.model_input_dims == layer.input_shape[0]:
        entry.model_input_dims = Dims(1, entry.text_count, max_length)
    elif entry.text_count > 1 and entry.model_input_dims and entry.model_input_dims[:2] != (1, 2):
        raise layer.error("input_shape", "with a select_text, expected 1:2:T")
    members, streaming = {entry.name}, {entry.name}
    for node in nodes:
        inside = [source.name in streaming for source in node.inputs]
        if not any(inside):
            continue
        if not all(inside):
            raise _create_error(node, entry, "it also reads a layer that is not packed")
        members.add(node.name)
        if not node.layer.pools_tokens:
            streaming.add(node.name)
    return TextStream(entry, getattr(layer, "padding_token", 0), frozenset(members))
