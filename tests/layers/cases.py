"""Small uses of every layer type, for the tests that walk the registry."""

import re
from dataclasses import dataclass
from typing import get_args

import numpy as np

from nntrainer_cli.graph.layer import LAYERS
from nntrainer_cli.layers.unsupported import UnsupportedLayer
from nntrainer_cli.ops.activation import ACTIVATIONS
from nntrainer_cli.ops.selection import Relation
from tests.support import Probe

#: Every built-in type that can run, by its usual name.
TYPES = {
    next(name for name, named in LAYERS.classes.items() if named is cls)
    for cls in LAYERS.classes.values()
    if cls.__module__.startswith("nntrainer_cli.")
    and not issubclass(cls, UnsupportedLayer)
    and not cls.predicts_tokens  # it needs a whole language model: see tests/interchange/huggingface/decoders
    and not cls.takes_text  # it is a model's input: see tests/interchange/huggingface/encoders
    and cls is not LAYERS.find("select_text")  # it needs a text_input: see test_text_pairs.py
}

RANGES = {"": (-1.5, 1.5), "+": (0.3, 1.3), "!": (-8, 8)}


def section(name, keys):
    """`keys` is `key=value` words."""
    return "\n".join([f"[{name}]", *keys.split(), ""])


@dataclass(frozen=True)
class Case:
    type: str
    #: `key=value` words.
    keys: str = ""
    #: A shape for each input. A suffix sets its values: one of RANGES, or `<n` for indices below n.
    inputs: str = "2:3:4"
    outputs: int = 1

    def __str__(self):
        return " ".join(filter(None, (self.type, self.keys, self.inputs))).replace(" ", "_")

    @property
    def input_buffers(self):
        """The shape and the suffix of each input, by its layer's name."""
        words = self.inputs.split() or ["1"]  # a model needs an input, even if the layer does not
        return {f"in{i}": re.fullmatch(r"([\d:]+)(.*)", word).groups() for i, word in enumerate(words)}

    def model(self, more="", *, shared=False, fan_out=False):
        """The layer, named `layer` and given `more` keys, between its inputs and a reader for each output."""
        text = section("model", f"input_layers={','.join(self.input_buffers)}")
        for name, (shape, _) in self.input_buffers.items():
            text += section(name, f"type=input input_shape={shape}")
            if fan_out:
                text += section(f"{name}/other", f"type=sin input_layers={name}")
        sources = f"input_layers={','.join(self.input_buffers)}" if self.inputs else ""
        for name in ("layer", "twin") if shared else ("layer",):
            sharing = "shared_from=layer" if name == "twin" else ""
            text += section(name, f"type={self.type} {self.keys} {sources} {sharing} {more}")
            for output in range(0 if LAYERS.classes[self.type].takes_label else self.outputs):
                for reader in ("identity", "cos") if fan_out else ("identity",):
                    text += section(
                        f"{name}/{reader}{output}", f"type={reader} input_layers={name}({output})"
                    )
        return text

    def probe(self, batch_size, more="", *, shared=False, fan_out=False, **options):
        """A probe of `model`, with random inputs, labels, output gradients and weights."""
        probe = Probe(self.model(more, shared=shared, fan_out=fan_out), batch_size, **options)
        random = np.random.default_rng(0)
        for x, (_, suffix) in zip(probe.inputs, self.input_buffers.values(), strict=True):
            if suffix.startswith("<"):
                x[...] = random.integers(int(suffix[1:]), size=x.shape)
            else:
                x[...] = random.uniform(*RANGES[suffix], x.shape)
        for label in probe.labels:
            label[...] = random.random(label.shape)
        for name, weight in probe.graph.weights.items():
            if weight.learnable:
                probe.set_weight(name, random.uniform(-1, 1, weight.shape))
        for dy in probe.output_gradients:
            dy[...] = random.uniform(-1, 1, dy.shape)
        return probe


SEQUENCE = "1:3:4"
CELL = "1:1:4 1:1:3"
LSTM_CELL = f"{CELL} 1:1:3"
QKV = "1:3:4 1:5:3 1:5:2"
ZONEOUT = "unit=3 max_timestep=2 timestep=1"

CASES = [
    Case("input"),
    Case("input", "standardization=true"),
    Case("weight", "dim=2:1:3 weight_name=w", ""),
    Case("fully_connected", "unit=3"),
    Case("fully_connected", "unit=1 disable_bias=true", SEQUENCE),
    Case("fully_connected", "unit=3 lora_rank=2 lora_alpha=3"),
    Case("fully_connected", "unit=3 lora_rank=2 weight_dtype=QINT8"),
    Case("linear", "unit=3"),
    Case("expert_router", "unit=3"),
    Case("linear", "unit=3 lora_rank=2 lora_alpha=3 disable_bias=true weight_dtype=Q8_0"),
    Case("position_embedding", "max_timestep=5", SEQUENCE),
    Case("pair_features", "embedding_scale=0.5", "1:1:4 1:1:4"),
    Case("cosine_loss", "score_range=1,5", "1:1:4 1:1:4"),
    Case("in_batch_negatives", "scale=3", "1:1:4 1:1:4"),
    Case("rms_normalization", "group_width=2"),
    Case("embedding", "in_dim=4 out_dim=3", "1:1:6<4"),
    Case("conv2d", "filters=3 kernel_size=2,3 padding=same"),
    Case("conv2d", "filters=2 kernel_size=3,2 stride=2,3 dilation=1,2 padding=2,0,1,3", "3:5:7"),
    Case("conv2d", "filters=6 kernel_size=2 groups=2 disable_bias=true", "4:3:3"),
    Case("conv2d", "filters=3 kernel_size=3 groups=3 padding=1 stride=2", "3:4:5"),
    Case("conv2d", "filters=2 kernel_size=1", "1:3:4"),
    Case("conv1d", "filters=3 kernel_size=3 dilation=2 padding=causal", "2:1:7"),
    Case("conv1d", "filters=4 kernel_size=2 stride=2 groups=2 padding=0,1 disable_bias=true", "2:1:7"),
    Case("conv2dtranspose", "filters=3 kernel_size=2,3 stride=2,1 dilation=1,2 padding=1,0,0,2"),
    Case("conv2dtranspose", "filters=1 kernel_size=3 stride=2 padding=same disable_bias=true"),
    Case("pooling2d", "pooling=max pool_size=2,3 stride=2,1 padding=same"),
    Case("pooling2d", "pooling=max pool_size=2 stride=2", "2:5:4"),
    Case("pooling2d", "pooling=average pool_size=2 padding=same"),
    Case("pooling2d", "pooling=average pool_size=3,2 stride=2 padding=2,0,0,1"),
    Case("pooling2d", "pooling=global_max"),
    Case("pooling2d", "pooling=global_average"),
    Case("upsample2d", "upsample=nearest kernel_size=2,3"),
    Case("upsample2d", "upsample=bilinear kernel_size=3,2"),
    Case("upsample2d", "upsample=bilinear kernel_size=2,1", "2:1:3"),
    Case("channel_shuffle", "split_number=2", "6:2:1"),
    Case("batch_normalization"),
    Case("batch_normalization", "axis=2"),
    Case("batch_normalization", "update_statistics=true", SEQUENCE),
    *(Case("layer_normalization", f"axis={axes}") for axes in ("3", "1", "1,3", "1,2,3", "0,2")),
    Case("rms_normalization", "", SEQUENCE),
    *(Case("activation", f"activation={name}", "1:3:9!") for name in ACTIVATIONS),
    Case("activation", "activation=leaky_relu negative_slope=0.2", "1:3:9!"),
    Case("dropout", "dropout_rate=0.4", "2:3:4 1:1:9", outputs=2),
    Case("rnn", "unit=3", SEQUENCE),
    Case("rnn", "unit=3 dropout_rate=0.3 hidden_state_activation=swish", SEQUENCE),
    Case("lstm", "unit=2 return_sequences=true bidirectional=true dropout_rate=0.3", SEQUENCE),
    Case("lstm", "unit=3 bidirectional=true integrate_bias=true", SEQUENCE),
    Case("lstm", "unit=2 hidden_state_activation=gelu recurrent_activation=softmax", SEQUENCE),
    Case("gru", "unit=3 return_sequences=true", SEQUENCE),
    Case("gru", "unit=2 reset_after=false dropout_rate=0.3 disable_bias=true", SEQUENCE),
    Case("rnncell", "unit=3 dropout_rate=0.3", CELL),
    Case("grucell", "unit=3", CELL),
    Case("grucell", "unit=3 reset_after=false", CELL),
    Case("lstmcell", "unit=3", LSTM_CELL, outputs=2),
    Case("zoneout_lstmcell", ZONEOUT, LSTM_CELL, outputs=2),
    Case(
        "zoneout_lstmcell",
        f"{ZONEOUT} hidden_state_zoneout_rate=0.5 cell_state_zoneout_rate=0.3",
        LSTM_CELL,
        outputs=2,
    ),
    Case("attention", "", "1:3:4 1:5:4"),
    Case("attention", "scaled_dot_product=true causal_mask=true", "1:3:4 1:5:4 1:5:4"),
    Case("multi_head_attention", "num_heads=2 causal=true", QKV),
    Case("multi_head_attention", "num_heads=2 projected_value_dim=3 output_shape=2", f"{QKV} 2:3:5"),
    Case(
        "multi_head_attention", "num_heads=2 dropout_rate=0.3 return_attention_weight=after", QKV, outputs=2
    ),
    Case(
        "multi_head_attention",
        "dropout_rate=0.3 return_attention_weight=before disable_bias=true",
        QKV,
        outputs=2,
    ),
    Case("mol_attention", "unit=3 mol_k=2", "1:1:3 1:5:3 1:1:2", outputs=2),
    Case("mol_attention", "unit=3 mol_k=2", "1:1:3 1:5:3 1:1:2 1:1:1<5"),
    Case("positional_encoding", "max_timestep=4", SEQUENCE),
    Case("self_attention", "num_heads=2", "1:3:4 1:3:4 1:3:4"),
    *(
        Case("token_pooling", f"pooling={name}", "1:3:4")
        for name in ("mean", "first", "max", "mean_sqrt_len")
    ),
    Case("layer_scale"),
    Case("member_scale", "members=3", "1:1:4"),
    Case("member_scale", "", "1:3:4"),
    Case("member_mean", "", "1:3:4"),
    Case("flatten"),
    Case("flatten", "start_dimension=1 end_dimension=2"),
    Case("reshape", "target_shape=4:2:3"),
    Case("permute", "direction=2,3,1"),
    Case("permute", "direction=2,1,3", SEQUENCE),
    Case("concat", "", "2:3:4 2:3:1 2:3:2"),
    Case("concat", "axis=2", "2:3:4 2:1:4"),
    Case("split", "axis=2", outputs=3),
    Case("split", "axis=3 split_number=4", outputs=2),
    Case("slice", "axis=3 start_index=2 end_index=4"),
    Case("slice", "axis=1 start_index=1 end_index=2"),
    Case("gather", "axis=2", "2:3:4 2:5:4<3"),
    Case("gather", "axis=3", "2:3:4 1:1:6<4"),
    Case("identity", "", "2:3:4 1:1:2", outputs=2),
    Case("multiout", outputs=3),
    Case("addition", "", "2:3:4 2:3:4 2:1:4"),
    Case("addition"),
    Case("ensemble", "", "2:3:4 2:3:4 2:3:4"),
    *(
        Case(name, "", inputs)
        for name in ("add", "subtract", "multiply", "divide")
        for inputs in ("2:3:4 2:3:4+", "2:3:4 2:1:1+", "1:3:1 2:1:4+")
    ),
    Case("matmul", "", "2:3:4 2:4:5"),
    Case("matmul", "inplace=true", "2:3:4 1:4:1"),
    *(Case("pow", f"exponent={exponent}") for exponent in (0, 1, 3)),
    Case("pow", "exponent=-0.7", "2:3:4+"),
    *(Case(name, "inplace=true", "1:3:4+") for name in ("sqrt", "sin", "cos", "tan", "negative")),
    Case("scale", "factor=0.3", "1:3:4"),
    Case("rms_normalization", "group_width=2 disable_gamma=true", "1:3:4"),
    Case("cast"),
    Case("log_softmax", "", "2:3:4!"),
    Case("token_embedding", "vocabulary=5 unit=3 scale=2", "1:1:6<5"),
    Case("bigram_embedding", "vocabulary=7 unit=3", "1:1:6<9000"),
    *(Case("clip", keys) for keys in ("min=-0.7 max=0.3", "min=0.1", "max=3.4028235e38")),
    *(Case("compare", f"relation={name}", "2:3:4<3 2:1:4<3") for name in get_args(Relation)),
    *(Case("where", "", inputs) for inputs in ("2:3:4<2 2:3:4 1:1:1", "1:3:1<3 2:1:4 2:3:4")),
    *(Case(name, keys) for name in ("reduce_sum", "reduce_mean") for keys in ("axis=1", "axis=3", "")),
    Case("linear_forecast", "", "1:5:1", outputs=3),
    Case("linear_forecast", "horizon=3 first_step=1 labels=2 covariates=1 lags=2", "1:4:5", outputs=3),
    Case("preprocess_flip"),
    Case("preprocess_translate", "random_translate=0.6", "2:4:5"),
    Case("preprocess_l2norm", "epsilon=0.1", "1:1:5"),
]

#: ONNX has no form for these.
DECODER_CASES = [
    Case("causal_convolution", "kernel_size=3", "1:5:4"),
    Case("gated_delta_rule", "key_heads=2 key_width=3", "1:7:20 1:7:4 1:7:4"),
    Case("expert_gate_up", "unit=3 top_k=2 slice_experts=2", "1:3:4 1:3:5"),
    Case("expert_gate_up", "unit=3 top_k=1 lora_rank=2 lora_alpha=3", "1:3:4 1:3:5"),
    Case("expert_down", "unit=3 slice_experts=2", "3:2:8 1:3:5"),
    Case("expert_down", "unit=3 scale_experts=true", "3:2:8 1:3:5"),
    Case("expert_down", "unit=3 normalize_top_k=false gate_activation=tanh lora_rank=2", "3:2:8 1:3:5"),
    Case("causal_attention", "num_heads=1", f"{SEQUENCE} {SEQUENCE} {SEQUENCE}"),
    Case("causal_attention", "num_heads=4 window=2 rope_theta=10 rope_factor=2", "1:5:8 1:5:4 1:5:4"),
    Case(
        "causal_attention",
        "num_heads=1 rope_theta=10 rope_width=4 rope_long_divisors=2,3 rope_short_length=3 rope_amplitude=1.2 "
        "rope_query_growth=0.5,2",
        "1:5:6 1:5:6 1:5:6",
    ),
    Case("causal_attention", "num_heads=2 softcap=0.5", "1:5:8 1:5:4 1:5:4"),
]

LOSS_CASES = [
    *(Case(name) for name in ("mse", "mae", "cross_sigmoid", "cross_softmax")),
    Case("cross_softmax", "label_smoothing=0.2 class_weights=1,2,0.5,3", "1:1:4"),
    Case("cross_sigmoid", "label_smoothing=0.2 class_weights=1,2", "1:1:1"),
    Case("cross_token", "label_smoothing=0.1 class_weights=1,3,2", "1:4:3"),
    Case("cross_pixel", "class_weights=1,3 loss_weight=0.3"),
    Case("mse", "loss_weight=2.5"),
    Case("kld", "", "1:3:4+"),
    Case("detection", "max_boxes=12 box_weight=2 loss_weight=0.5", "2:5:6 4:5:6"),
    Case("detection", "max_boxes=12", "1:3:4"),
    Case("reconstruction_error", "", "1:1:24 2:3:4"),
    Case("quantile_forecast", "", "1:1:2 1:1:2 1:1:2+"),
    Case("quantile_forecast", "quantiles=0.05,0.25,0.5,0.9", "1:1:24 1:3:2 1:3:2+"),
]
