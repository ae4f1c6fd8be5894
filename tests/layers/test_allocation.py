"""No layer's step allocates anything that grows with its tensors."""

import tracemalloc

import pytest

from nntrainer_cli.ops.activation import ACTIVATIONS
from tests.layers.cases import TYPES, Case

#: In each case one sample of the main tensor has 1 MiB. NumPy's block-sized temporaries stay below that.
LIMIT_BYTES = 900 << 10
IMAGE, SEQUENCE, ROW = "4:256:256", "1:64:4096", "1:1:262144"
ONE_INPUT = "sqrt sin cos tan negative flatten multiout identity preprocess_flip batch_normalization"
LOSSES = "mse mae cross_sigmoid cross_softmax cross_pixel kld constant_derivative"
SQUARE, CELL = "1:512:512", f"{ROW} 1:1:2"

LARGE_CASES = [
    *(Case(name, "", f"{IMAGE}+") for name in f"{ONE_INPUT} {LOSSES}".split()),
    *(Case("activation", f"activation={name}", IMAGE) for name in ACTIVATIONS),
    *(Case(name, "", f"{IMAGE} 4:1:256+") for name in ("add", "subtract", "multiply", "divide", "addition")),
    *(Case(name, "axis=1", IMAGE) for name in ("reduce_sum", "reduce_mean", "layer_normalization")),
    *(Case("pooling2d", f"pooling={kind} pool_size=2", IMAGE) for kind in ("max", "average")),
    *(Case("pooling2d", f"pooling=global_{kind}", IMAGE) for kind in ("max", "average")),
    *(Case("upsample2d", f"upsample={kind} kernel_size=2,1", IMAGE) for kind in ("nearest", "bilinear")),
    *(Case(name, "filters=4 kernel_size=2", IMAGE) for name in ("conv2d", "conv2dtranspose")),
    *(
        Case(name, "unit=64 return_sequences=true dropout_rate=0.1", SEQUENCE)
        for name in ("rnn", "lstm", "gru")
    ),
    *(Case(name, "unit=2", CELL) for name in ("rnncell", "grucell")),
    Case("lstmcell", "unit=2", f"{CELL} 1:1:2"),
    Case("zoneout_lstmcell", "unit=2 max_timestep=1 timestep=0 cell_state_zoneout_rate=0.5", f"{CELL} 1:1:2"),
    Case("input", "standardization=true", IMAGE),
    Case("weight", f"dim={IMAGE}", ""),
    Case("fully_connected", "unit=512 lora_rank=2", SQUARE),
    Case("embedding", "in_dim=512 out_dim=512", "1:1:512<512"),
    Case("linear", "unit=512 lora_rank=2", SQUARE),
    Case("token_embedding", "vocabulary=512 unit=512", "1:1:512<512"),
    Case("position_embedding", "max_timestep=512", SQUARE),
    Case("causal_attention", "num_heads=4 rope_theta=100", f"{SQUARE} {SQUARE} {SQUARE}"),
    Case("scale", "factor=0.3", IMAGE),
    Case("expert_router", "unit=512", SQUARE),
    Case("expert_gate_up", "unit=128 top_k=2 slice_experts=2", f"{SQUARE} 1:512:4"),
    Case("expert_down", "unit=512 lora_rank=2", "512:2:256 1:512:4"),
    Case("causal_convolution", "kernel_size=4", SQUARE),
    Case("gated_delta_rule", "key_heads=4 key_width=16", "1:64:4096 1:64:4 1:64:4"),
    Case("self_attention", "num_heads=4", f"{SQUARE} {SQUARE} {SQUARE}"),
    *(Case("token_pooling", f"pooling={kind}", SQUARE) for kind in ("mean", "max")),
    Case("detection", "", f"{IMAGE} {IMAGE}"),
    Case("cross_token", "", SQUARE),
    Case("linear_forecast", "labels=2", "1:65536:3", outputs=3),
    Case("quantile_forecast", "", f"{SQUARE} {SQUARE} {SQUARE}"),
    Case("reconstruction_error", "", f"{IMAGE} {IMAGE}"),
    Case("bigram_embedding", "vocabulary=512 unit=512", "1:1:512<512"),
    Case("ensemble", "", f"{IMAGE} {IMAGE}"),
    *(Case(name, "", f"{ROW} {ROW}") for name in ("pair_features", "cosine_loss", "in_batch_negatives")),
    Case("layer_scale", "", IMAGE),
    Case("member_scale", "members=2", ROW),
    Case("member_mean", "", SEQUENCE),
    Case("gather", "axis=3", f"{IMAGE} {IMAGE}<256"),
    Case("conv1d", "filters=4 kernel_size=2", "4:1:65536"),
    Case("channel_shuffle", "split_number=2", IMAGE),
    Case("rms_normalization", "", IMAGE),
    Case("dropout", "dropout_rate=0.5", IMAGE),
    Case("attention", "causal_mask=true", "1:512:8 1:512:8"),
    Case("multi_head_attention", "num_heads=2 dropout_rate=0.1", "1:512:8 1:512:8 1:512:8"),
    Case("mol_attention", "unit=2 mol_k=2", f"1:1:512 {SQUARE} 1:1:2"),
    Case("positional_encoding", "max_timestep=512", SQUARE),
    Case("reshape", f"target_shape={SQUARE}", IMAGE),
    Case("permute", "direction=3,1,2", IMAGE),
    Case("concat", "axis=2", f"{IMAGE} {IMAGE}"),
    Case("split", "axis=3 split_number=2", IMAGE, outputs=2),
    Case("slice", "axis=3 start_index=2 end_index=257", IMAGE),
    Case("matmul", "", f"{IMAGE} 1:256:256"),
    Case("pow", "exponent=3", f"{IMAGE}+"),
    Case("cast", "tensor_dtype=FP16", IMAGE),
    Case("log_softmax", "", IMAGE),
    Case("clip", "min=-1 max=1", IMAGE),
    Case("compare", "relation=less", f"{IMAGE} 4:1:256"),
    Case("where", "", f"{IMAGE}<2 {IMAGE} 4:1:256"),
    Case("preprocess_translate", "random_translate=0.2", IMAGE),
    Case("preprocess_l2norm", "", ROW),
    Case("log_mel", "", ROW),
    Case("centroid_knn", "num_class=2", IMAGE),
]


def test_every_layer_type_has_a_case():
    assert {case.type for case in LARGE_CASES} == TYPES


@pytest.mark.parametrize("case", LARGE_CASES, ids=str)
def test_a_step_allocates_no_tensor(case):
    probe = case.probe(2, differentiate=None if case.type in ("centroid_knn", "log_mel") else "all")
    if "gelu" in case.keys or case.type == "log_mel":
        probe.run()  # they import on first use, and gelu fits a polynomial
    tracemalloc.start()
    try:
        probe.program.run()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < LIMIT_BYTES
