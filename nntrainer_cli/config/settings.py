"""The keys of the [Model] section."""

from pathlib import Path
from typing import Annotated, Literal

from nntrainer_cli.config.properties import Configurable, choice, prop
from nntrainer_cli.config.values import Connection, Name, Size, ValueType
from nntrainer_cli.quantization.types import QUANTIZATION_TYPES

_OTHER_TYPES = ("QINT4", "QINT16", "UINT4", "UINT8", "UINT16", "BCQ")


def _parse_storage(text: str) -> str:
    if text.upper() in _OTHER_TYPES:
        raise ValueError(
            f"the type {text.upper()} is not supported; use one of {', '.join(QUANTIZATION_TYPES)}"
        )
    storage: str = choice(*QUANTIZATION_TYPES).parse(text)
    return storage


def _parse_tensor_type(text: str) -> tuple[str, str]:
    weights, dash, activations = (part.strip() for part in text.partition("-"))
    if not dash:
        raise ValueError("expected the weights' type, '-' and the activations' type, such as FP32-FP16")
    storage = _parse_storage(weights)
    if activations.upper() not in ("FP32", "FP16"):
        raise ValueError(f"activations of type {activations.upper()} are not supported; use FP32 or FP16")
    return storage, activations.upper()


Storage = Annotated[str, ValueType(", ".join(QUANTIZATION_TYPES), _parse_storage)]
TensorType = Annotated[tuple[str, str], ValueType("WEIGHTS-ACTIVATIONS", _parse_tensor_type)]


class ModelSettings(Configurable):
    """The model as a whole. `type` is accepted and has no effect."""

    extends: Path | None = prop(
        None, doc="Inherit the sections and keys of this model file, and override or add to them."
    )
    epochs: int = prop(1, min=1, doc="Train until the epoch with this number is complete.")
    batch_size: int = prop(
        1, min=1, doc="Set the number of samples in one update, summed over all processes."
    )
    loss: str | None = prop(
        None,
        doc="Add this loss after each layer that has no consumer: `cross`, or the type of any loss layer.",
    )
    label_smoothing: float = prop(
        0.0, min=0, below=1, doc="Set `label_smoothing` for each loss layer that does not set it."
    )
    class_weights: str | None = prop(
        None, doc="Set `class_weights` for each loss layer that does not set it."
    )
    calibrate: bool = prop(False, doc="Set `calibrate` for each cross entropy that does not set it.")
    decision_threshold: str | None = prop(
        None, doc="Set `decision_threshold` for each cross entropy that does not set it."
    )
    positive_class: str | None = prop(
        None, doc="Set `positive_class` for each cross entropy that does not set it."
    )
    input_layers: tuple[Connection, ...] = prop((), doc="Set the order of the model's inputs.")
    label_layers: tuple[Name, ...] = prop((), doc="Set the order of the labels.")
    decode_heads: bool = prop(
        False, doc="Make `infer` give the predicted classes of every head, and name all outputs."
    )
    freeze: tuple[str, ...] = prop((), doc="Freeze the layers whose names match these patterns (`*`, `?`).")
    unfreeze: tuple[str, ...] = prop(
        (), doc="Train the layers whose names match these patterns, even if they are otherwise frozen."
    )
    clip_grad_by_norm: float | None = prop(
        None, min=0, doc="Clip gradients to this global norm. This overrides the value of every layer."
    )
    lora_rank: int | None = prop(
        None, min=1, doc="Add LoRA adapters of this rank to `lora_targets`, and freeze all other weights."
    )
    lora_alpha: float | None = prop(
        None, above=0, doc="Scale the LoRA update by this value divided by the rank. The default is the rank."
    )
    lora_targets: tuple[str, ...] = prop(
        (),
        doc="Select layers by name patterns, or by suffixes such as `q_proj`. The default is every projection "
        "in the repeated blocks, except experts and their routers.",
    )

    tokenizer: Path | None = prop(None, doc="Load the `tokenizer.json` of a text model from this directory.")
    max_length: int = prop(
        512,
        min=2,
        max=1 << 20,
        doc="Set the maximum number of tokens in a sample. It does not limit generation.",
    )
    objective: Literal["sft", "dpo"] = prop(
        "sft",
        doc="Train a language model on its answers, or on pairs of them by [direct preference "
        "optimization](../guides/language-data.md#preferences-dpo).",
    )
    beta: float = prop(
        0.1, above=0, doc="Scale the rewards of DPO. A higher value stays closer to the reference."
    )
    reference_weights: Path | None = prop(
        None,
        doc="Load this tuned file over `weights` for the reference of DPO. Training also starts from it.",
    )

    weights: Path | None = prop(
        None,
        doc="Load the initial weights from this file. A saved file then holds only the weights that differ from it.",
    )
    save_path: Path | None = prop(
        None, doc="Write the weights to this `.bin` or `.safetensors` file after each epoch."
    )
    save_best_path: Path | None = prop(
        None, doc="Write the weights to this file whenever the validation result is the best so far."
    )
    continue_train: bool = prop(
        False, doc="Keep the epoch, iteration and Adam moments of the loaded weights."
    )
    shared_weight_position: Literal["last", "first"] = prop(
        "last",
        doc="Select where a `.bin` file stores a trainable shared weight. Use `first` for NNTrainer 0.4 and 0.5.",
    )
    checkpoint_steps: int | None = prop(
        None, min=1, doc="Also write the checkpoint at this interval, in updates."
    )
    monitor: str | None = prop(
        None,
        doc="Set the [validation metric](../guides/training.md#monitoring-a-metric) that selects the best "
        "epoch and stops early, such as `macro_f1`, or `HEAD:mae` with several heads.",
    )
    validate_first: bool = prop(
        False,
        doc="Validate before the first update too, as epoch 0, so that the initial weights can be the best ones.",
    )
    early_stopping_patience: int | None = prop(
        None,
        min=1,
        aliases=("patience",),
        doc="Stop after this many epochs without a lower validation loss, or a better `monitor`.",
    )
    early_stopping_min_delta: float = prop(
        0.0, min=0, doc="Count a change as an improvement only if it exceeds this value."
    )
    early_stopping_start: int = prop(
        0, min=0, doc="Select the best epoch, and count `early_stopping_patience`, only from this epoch on."
    )
    online_updates: Literal["guarded", "plain"] = prop(
        "guarded",
        doc="Select how `Model.learn` and a C export update trained weights: [guarded against "
        "forgetting](../guides/online-learning.md), or as `train` does.",
    )
    cache_features: bool = prop(
        False, doc="Compute the outputs of the leading frozen layers once, and reuse them."
    )

    memory_optimization: bool = prop(True, doc="The value `false` selects the planner that reuses no memory.")
    memory_budget: Size | None = prop(
        None, doc="Limit the resident memory of the whole process to this size."
    )
    fsu: bool = prop(False, aliases=("memory_swap",), doc="Allow swapping tensors to storage.")
    fsu_path: Path | None = prop(
        None,
        aliases=("memory_swap_path",),
        doc="Swap to this directory. The default is the directory of the model file.",
    )
    fsu_lookahead: int = prop(
        0,
        min=0,
        aliases=("memory_swap_lookahead",),
        doc="This key has no effect: the planner prefetches as far ahead as memory allows.",
    )
    storage_speed: Size | None = prop(
        None,
        min=1,
        doc="Assume this throughput, in bytes per second, for swap and weight files, such as `20MB`. The "
        "default is 2 GB.",
    )
    micro_batch: int | None = prop(
        None, min=1, doc="Use gradient accumulation, over micro-batches of this many samples."
    )
    micro_batch_statistics: bool = prop(
        False, doc="Allow batch normalization to compute its statistics from each micro-batch."
    )
    model_tensor_type: TensorType = prop(
        ("FP32", "FP32"), doc="Select the storage types of weights and saved activations."
    )
    compute_type: Literal["FP32", "BF16", "INT8", "FAKE_INT8"] = prop(
        "FP32",
        doc="The value `BF16` [rounds the operands of matmuls](../guides/precision.md#bf16-matmul) to bfloat16. "
        "`INT8` computes the layers that have a `quantization` key in integers, or "
        "[the matmuls of a quantized language model](../guides/precision.md#int8-language-models). "
        "`FAKE_INT8` only rounds those layers' "
        "outputs and their trainable matrices, in float32, for quantization-aware training.",
    )
    loss_scale: float = prop(
        1.0, above=0, doc="Set the initial loss scale for FP16. It has no effect in float32."
    )
    tensor_format: Literal["NCHW", "NHWC"] = prop(
        "NCHW", doc="This key has no effect; see `layout` in the data sections."
    )
    tensor_type: str | None = prop(None, doc="This key has no effect; see `model_tensor_type`.")

    @property
    def uses_quantization(self) -> bool:
        """Whether the layers' `quantization` keys take effect."""
        return self.compute_type in ("INT8", "FAKE_INT8")
