"""The table that the modules of `lowerings` fill."""

from collections.abc import Callable, Mapping
from typing import Any

from nntrainer_cli.engines.registry import Registry
from nntrainer_cli.ops.kernel import Kernel
from nntrainer_cli.ops.launch import Launch, named

#: For a module of `ops`, the modules of `lowerings` that implement its kernels, the most used first.
#: A kernel that is not found there imports all lowerings, which costs only memory.
LOWERINGS_BY_OP_MODULE = {
    "activation": ("activation",),
    "arithmetic": ("arithmetic", "axis", "precision"),
    "attention": ("sequence",),
    "attention_position": ("sequence",),
    "audio": ("audio",),
    "batch_gather": ("batch_gather",),
    "batch_norm": ("batch_norm",),
    "causal_attention": ("text",),
    "rotary": ("text",),
    "causal_convolution": ("token_recurrence",),
    "channels_last": ("convolution", "pooling"),
    "control": ("loss",),
    "convolution": ("batch_norm",),
    "delta_rule": ("token_recurrence",),
    "detection": ("detection",),
    "dropout": ("elementwise",),
    "dynamic_int8": ("dynamic_int8",),
    "elementwise": ("elementwise",),
    "embedding": ("lookup",),
    "experts": ("experts",),
    "framed_audio": ("framed_audio",),
    "fused": ("dense", "update", "batch_norm", "convolution"),
    "half": ("precision",),
    "image": ("axis",),
    "int8": ("int8",),
    "int8_activation": ("int8",),
    "int8_arithmetic": ("int8",),
    "int8_convolution": ("int8_convolution",),
    "int8_image": ("int8", "int8_copy"),
    "int8_rounding": ("int8",),
    "layer_norm": ("layer_norm",),
    "linear": ("dense", "precision"),
    "loss": ("loss",),
    "packed": ("precision",),
    "pooling": ("pooling",),
    "preference": ("preference",),
    "preprocess": ("preprocess",),
    "recurrent": ("sequence",),
    "shape": ("axis",),
    "text_layout": ("text",),
    "update": ("update",),
    "vocabulary": ("text",),
}
ROUTINES = Registry(f"{__package__}.lowerings", modules_by_op_module=LOWERINGS_BY_OP_MODULE)
implements = ROUTINES.implements


def add_routine[K: Kernel](
    op_type: type[K], routine: str, operands: str, get_settings: Callable[[K], Mapping[str, Any]] = vars
) -> None:
    """Lower `op_type` to one launch of `routine`. `operands` names the inputs, outputs and sizes, as for `named`.

    `get_settings` gives the other arguments. By default they are the kernel's fields.
    """
    implements(op_type)(
        lambda kernel, *tensors: Launch(routine, **get_settings(kernel), **named(operands, tensors))
    )
