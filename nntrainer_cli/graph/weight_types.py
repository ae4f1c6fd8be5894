"""Which of a layer's weights take the storage type that the layer declares."""

from nntrainer_cli.graph.weight import Weight

_KEPT_EXACT = ("gamma", "beta", "loraA", "loraB")


def is_held_fixed(weight: Weight) -> bool:
    """The base of a LoRA layer, or conv1d's unused bias: no optimizer touches them here, but NNTrainer's does."""
    return not weight.learnable and weight.role.partition(".")[0] in ("weight", "bias", "expert_scale")


def is_constant(weight: Weight) -> bool:
    """Whether no step changes it, and it is no adapter."""
    return not (weight.trainable or weight.is_adapter) and (weight.learnable or is_held_fixed(weight))


def storage_of(weight: Weight, declared: str | None = None) -> str:
    """Matrices, filters and embeddings take the type. Biases, norms, LoRA factors and statistics stay FP32."""
    is_matrix = len(weight.shape) > 1 and (weight.learnable or is_held_fixed(weight))
    return (declared or weight.storage) if is_matrix and weight.role not in _KEPT_EXACT else "FP32"
