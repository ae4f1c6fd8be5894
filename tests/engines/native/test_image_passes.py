"""The layout and fusion passes: whole image models give the numbers of the NumPy engine in float64."""

from collections import Counter

import numpy as np
import pytest

from tests.engines.native.harness import assert_close, normal
from tests.support import Probe

CONV = "conv2d filters=18 kernel_size=3,3 padding=same"
THIN = "conv2d filters=4 kernel_size=3,3 padding=same"
HALVE = "pooling2d pooling=max pool_size=2,2 stride=2,2"
NORM = "batch_normalization"
RESIDUAL = [
    f"a {CONV} disable_bias=true",
    f"b {NORM} activation=relu",
    f"inner {CONV} activation=relu",
    f"c {CONV}",
    f"d {NORM}",
    "e addition input_layers=d,b activation=relu",
    f"f {CONV} stride=2,2",
    f"g {NORM}",
    "h conv2d filters=18 kernel_size=1,1 stride=2,2 input_layers=e",
    f"i {NORM}",
    "j addition input_layers=g,i activation=relu",
    "k pooling2d pooling=global_average",
]
DEPTHWISE = "conv2d filters=40 groups=40 kernel_size=3,3 padding=same"
MOBILE = [
    f"a {CONV}",
    "expand conv2d filters=40 kernel_size=1,1 disable_bias=true",
    f"b {NORM} activation=relu6",
    f"depthwise {DEPTHWISE}",
    f"c {NORM} activation=relu6",
    "project conv2d filters=18 kernel_size=1,1",
    f"d {NORM}",
    "e addition input_layers=a,d",
    "f conv2d filters=40 kernel_size=3,3 activation=relu",
    f"g {DEPTHWISE} stride=2,2 activation=relu",
    "h conv2d filters=40 kernel_size=1,1 activation=relu",
    f"i {DEPTHWISE}",
    "j conv2d filters=9 kernel_size=1,1",
]
MODELS = {
    "mobile": MOBILE,
    "mobile, with a wide image that is read twice": [
        *MOBILE[:6],
        "k conv2d filters=9 kernel_size=1,1 input_layers=b",
    ],
    "residual": RESIDUAL,
    "frozen statistics": [line + " trainable=false" * (NORM in line) for line in RESIDUAL],
    "thin, then wide": [f"a {THIN} activation=relu", f"b {HALVE}", f"c {CONV} activation=relu", f"d {HALVE}"],
    "thin residual": [f"a {THIN} activation=relu", f"b {THIN}", f"c {NORM}", "d addition input_layers=a,c"],
    "relu6": [f"a {CONV} activation=relu6", f"b {CONV}", f"c {NORM} activation=relu6", f"d {CONV}"],
    "dropout": [f"a {CONV} activation=relu", "b dropout dropout_rate=0.5", f"c {CONV}"],
    "reshaped": [f"a {CONV}", "b reshape target_shape=9:20:11 activation=relu", f"c {CONV}", "d flatten"],
    "permuted": [f"a {CONV}", "b permute direction=2,3,1", f"c {CONV} activation=tanh"],
    "other axis": [f"a {CONV}", f"b {NORM} axis=2 activation=relu", f"c {CONV}", f"d {NORM} axis=3"],
    "one channel": ["a conv2d filters=1 kernel_size=5,5", f"b {NORM}", f"c {CONV}"],
    "added to itself": [
        f"a {CONV}",
        "b addition input_layers=a,a",
        f"c {CONV}",
        "d addition input_layers=c,b",
    ],
    "relu with two readers": [f"a {CONV} activation=relu", f"b {HALVE}", f"c {CONV} input_layers=a"],
    "shared filter": [f"a {CONV}", f"b {CONV} activation=relu", f"c {CONV} shared_from=b"],
    "concatenated": [
        f"a {CONV}",
        f"b {THIN} input_layers=x",
        "c concat input_layers=a,b axis=1",
        f"d {CONV}",
    ],
    "gated": [
        f"a {CONV}",
        "b pooling2d pooling=global_average",
        "c conv2d filters=18 kernel_size=1,1 activation=sigmoid",
        "d multiply input_layers=a,c",
        "e pooling2d pooling=global_max",
    ],
    "enlarged": [f"a {CONV}", "b upsample2d upsample=bilinear kernel_size=2,3", f"c {CONV}"],
    "grouped": [f"a {CONV}", f"b {CONV} groups=18 activation=relu", f"c {CONV} groups=3 dilation=2,1"],
    "transposed": [
        "a conv2dtranspose filters=17 kernel_size=3,2 stride=2,2 activation=relu",
        f"b {NORM}",
        "c conv2dtranspose filters=2 kernel_size=3,3 padding=1",
        "d conv2dtranspose filters=3 kernel_size=2,2 stride=2,1 activation=relu",
    ],
}


def ini(lines):
    sections = ["[Model]\ntype = NeuralNetwork", "[x]\ntype = input\ninput_shape = 3:10:11"]
    for name, kind, *keys in map(str.split, lines):
        sections.append("\n".join([f"[{name}]", f"type = {kind}", *keys]))
    return "\n".join(sections)


def outcome(probe):
    """The outputs, and all gradients as one array: that of a bias before a normalisation is only rounding."""
    for seed, array in enumerate([*probe.inputs, *probe.output_gradients]):
        array[...] = normal(*array.shape, seed=seed)
    for seed, (name, weight) in enumerate(probe.graph.weights.items()):
        values = normal(weight.size, seed=seed) / (1 if len(weight.shape) == 1 else 8)
        probe.set_weight(name, 0.5 + values**2 if "variance" in name else values)
    probe.run()
    gradients = [
        array.ravel() for name, array in sorted(probe.program.results.items()) if name.startswith("gradient")
    ]
    return [*probe.outputs, *([np.concatenate(gradients)] if gradients else [])]


@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("name", MODELS)
def test_numbers(name, training):
    text, options = ini(MODELS[name]), {"training": training, "differentiate": "all" if training else None}
    expected = outcome(Probe(text, 3, "numpy", np.float64, **options))
    # The gradients are judged together, since that of a bias before a normalisation is nothing but rounding.
    assert_close(outcome(Probe(text, 3, "native", **options)), expected, medians=20 if training else 2)


def kernels(lines, **options):
    return Counter(
        call.kernel.name for call in Probe(ini(lines), 3, "native", **options).program.schedule.calls
    )


def test_inference_is_convolutions_alone():
    counts = kernels(RESIDUAL, training=False, differentiate=None)
    assert counts == {"Permute": 1, "FoldNormalization": 4, "Convolve": 5, "Pool": 1}


@pytest.mark.on_host("only the native engine joins them")
def test_depthwise_blocks_are_joined_where_no_gradient_needs_their_images():
    def counts(lines, **options):
        found = kernels(lines, **options)
        return found["Separable"], found["Convolve"]

    assert counts(MOBILE, training=False, differentiate=None) == (3, 2)
    assert counts(MOBILE, differentiate="weights") == (0, 9)
    frozen = [line + " trainable=false" * ("addition" not in line) for line in MOBILE[:9]]
    assert counts([*frozen, *MOBILE[9:]], differentiate="weights") == (1, 6)


def test_training_leaves_no_element_wise_call_between_convolutions():
    counts = kernels(RESIDUAL, differentiate="weights")
    assert (counts["Add"], counts["Activation"], counts["ActivationGradient"]) == (0, 0, 1)
