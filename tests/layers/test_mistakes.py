"""A mistake in a layer's section is reported at its key."""

import re

import numpy as np
import pytest

from nntrainer_cli.errors import InputError
from tests.layers.cases import Case
from tests.support import compiled

CONV, POOL = "filters=4 kernel_size=2", "pooling=max pool_size=2"
MISTAKES = {
    Case(
        "conv2d", "filters=1 kernel_size=4"
    ): "kernel_size = 4: the window spans 4x4, more than the input 2:3:4",
    Case("conv2d", f"{CONV} dilation=3"): "kernel_size = 2: the window spans 4x4",
    Case("conv2d", f"{CONV} groups=4"): "groups = 4: must divide the 2 input channels and the 4 filters",
    Case("conv2d", f"{CONV} stride=1,0"): "stride = 1,0: expected at least 1",
    **{
        Case("conv2d", f"{CONV} padding={text}"): f"padding = {text}: expected valid, same"
        for text in ("causal", "1,2,3", "-1")
    },
    Case("conv1d", CONV): "the input is 2:3:4; expected channels:1:length",
    Case("conv2dtranspose", f"{CONV} padding=2"): "padding = 2: removes the whole output",
    Case("pooling2d", "pooling=max"): "needs the key 'pool_size'",
    Case("pooling2d", "pooling=max pool_size=5"): "pool_size = 5: the window spans 5x5",
    Case("pooling2d", f"{POOL} padding=2,0,0,0"): "padding = 2,0,0,0: leaves a window with no pixel",
    Case("pooling2d", f"{POOL} padding=0,0,0,2"): "padding = 0,0,0,2: leaves a window with no pixel",
    Case("pooling2d", "pooling=global_max stride=2"): "stride = 2: global pooling has one window",
    Case("pooling2d", "pooling=global_max padding=1"): "padding = 1: global pooling has one window",
    Case("upsample2d", "upsample=nearest kernel_size=100000"): "its output would be 2:300000:400000",
    Case("channel_shuffle", "split_number=3"): "split_number = 3: must divide the 2 channels",
    Case("batch_normalization", "axis=0"): "axis = 0: weights cannot depend on the batch size",
    Case("embedding", "in_dim=2 out_dim=2"): "the input is 2:3:4; expected indices",
    Case("gather", "axis=1", "2:3:4 2:2:4"): "the indices 2:2:4 do not fit the data 2:3:4",
    Case("weight", "dim=2:1:1:3", ""): "dim = 2:1:1:3: a weight cannot depend on the batch size",
    Case("flatten", "start_dimension=3 end_dimension=2"): "start_dimension = 3: expected at most",
    Case("reshape", "target_shape=5:5"): "target_shape = 5:5: holds 25 values, but the input 2:3:4 has 24",
    Case("reshape", "target_shape=2:-1"): "target_shape = 2:-1: -1 flattens fully",
    Case("permute", "direction=0,1,2"): "direction = 0,1,2: expected 1, 2 and 3",
    Case("concat", "axis=1", "2:3:4 2:3:5"): "axis = 1: cannot join 2:3:4, 2:3:5",
    Case("split", "axis=3 split_number=3"): "split_number = 3: must divide 4",
    Case(
        "slice", "axis=3 start_index=5 end_index=6"
    ): "start_index = 5: axis 3 of 2:3:4 has the positions 1 to 4",
    Case("slice", "axis=3 start_index=2 end_index=6"): "end_index = 6: expected 3 to 5",
    Case("addition", "", "2:3:4 2:3:4 2:2:4"): "the shapes 2:3:4, 2:3:4, 2:2:4 do not fit",
    Case("matmul", "", "2:3:4 2:3:4"): "cannot multiply 2:3:4 by 2:3:4",
    Case("cast", "tensor_dtype=QINT8"): "tensor_dtype = QINT8: activations cannot be quantised",
    Case("preprocess_l2norm"): "the input is 2:3:4; expected 1:1:W",
    Case("time_dist"): "write 'distribute = true'",
    Case("backbone_nnstreamer", "model_path=x.pb"): "type = backbone_nnstreamer: an NNStreamer model",
}


@pytest.mark.parametrize("case", MISTAKES, ids=str)
def test_mistake(case):
    with pytest.raises(InputError, match=rf"model.ini:\d+: \[layer\] .*{re.escape(MISTAKES[case])}"):
        compiled(case.model())


@pytest.mark.parametrize("index", [4, -1, 1e30, np.nan])
@pytest.mark.parametrize(
    "case",
    [Case("embedding", "in_dim=4 out_dim=2", "1:1:3<4"), Case("gather", "axis=3", "1:1:4 1:1:3<4")],
    ids=str,
)
def test_an_index_out_of_range_names_the_layer(case, index, engine):
    probe = case.probe(2, engine=engine)
    probe.inputs[-1][1, ..., 2] = index
    with pytest.raises(
        InputError, match=r"\[layer\] .* holds the index .*; expected a whole number from 0 to 3"
    ):
        probe.run()
