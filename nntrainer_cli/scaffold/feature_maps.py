"""A pretrained convolutional backbone as a source of feature maps at several strides."""

import math
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from itertools import accumulate

from nntrainer_cli.errors import InputError
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.scaffold.pretrained import Backbone
from nntrainer_cli.scaffold.template import ModelTemplate, Noted, listed

#: The stages up to this stride are frozen. They have the largest tensors, and the most general filters.
_FROZEN_STRIDE = 4


def _list_strides(backbone: Backbone) -> dict[LayerNode, int]:
    """Return the stride of each layer whose output is a feature map, in the order in which they run."""
    strides = {}
    for node in backbone.model.graph.nodes:
        for stride in (1, 2, 4, 8, 16, 32):
            if node.output_dims[0][1:] == tuple(math.ceil(side / stride) for side in backbone.input_dims[1:]):
                strides[node] = stride
                break
    return strides


def _create_patterns(names: Iterable[str], other_names: Collection[str]) -> list[str]:
    """Return a few patterns, such as `layer1.*`, that match all `names` and none of `other_names`."""
    patterns: dict[str, None] = {}
    for name in names:
        candidates = (f"{prefix}.*" for prefix in accumulate(name.split(".")[:-1], lambda a, b: f"{a}.{b}"))
        is_exclusive = (
            each for each in candidates if not any(fnmatchcase(other, each) for other in other_names)
        )
        patterns[next(is_exclusive, name)] = None
    return list(patterns)


def add_feature_maps(
    template: ModelTemplate, backbone: Backbone, min_stride: int, max_stride: int
) -> dict[int, str]:
    """Add `backbone` behind `[input]`, cut after `max_stride`. Returns the last layer at each stride from `min_stride`.

    A backbone without `max_stride` is cut at its largest stride. Raises InputError if it has no `min_stride`.
    """
    request, strides = backbone.request, _list_strides(backbone)
    last_names = {stride: node.origin or node.name for node, stride in strides.items()}
    names: dict[int, str] = {}
    while (stride := min_stride << len(names)) <= max_stride and stride in last_names:
        names[stride] = last_names[stride]
    if backbone.tokens or not names:
        raise InputError(
            f"--from {request.pretrained}: a detector needs a feature map at stride {min_stride}, and this model has "
            "none; use a convolutional network such as hf:timm/resnet18.a1_in1k"
        )
    nodes = [node for node in backbone.model.graph.nodes if node.inputs or node.model_input_dims]
    end = max(
        (nodes.index(node) + 1 for node in nodes if 0 < strides.get(node, 0) <= _FROZEN_STRIDE), default=0
    )
    frozen, trained = ([node.name for node in part if node.weights] for part in (nodes[:end], nodes[end:]))
    template.add(
        "pretrained",
        backbone=request.written(backbone.model.file.path),
        weights=request.written(backbone.weights),
        input_layers="input",
        output_layer=Noted(names[max(names)], f"the last layer at stride {max(names)}"),
        trainable="true",
        freeze=Noted(listed(_create_patterns(frozen, trained)), f"the stages up to stride {_FROZEN_STRIDE}"),
    )
    return {stride: f"pretrained/{name}" for stride, name in names.items()}
