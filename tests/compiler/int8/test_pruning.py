"""An export drops the channels that no result depends on, and still gives the codes of `nntrainer infer`."""

import numpy as np
import pytest

from nntrainer_cli.formats.sources import array_source
from nntrainer_cli.interchange.c.arena import plan_arena
from nntrainer_cli.interchange.c.targets import platform_of
from nntrainer_cli.memory.plan import MemoryOptions
from nntrainer_cli.ops.encoding import Encoding
from tests.compiler.int8.support import create_sources, format_model, save_sources
from tests.interchange.c.support import export
from tests.interchange.c.test_int8 import draw_samples, infer_in_python
from tests.support import compiled, needs_native, write_ini

pytestmark = needs_native

FIRST = "x input input_shape=3:6:5 q=A; a conv2d filters=16 kernel_size=3,3 activation=relu q=C"
POINTWISE = "z conv2d filters=6 kernel_size=1,1 q=B"
PADDED = "z conv2d filters=6 kernel_size=3,3 padding=same q=B"
DEPTHWISE = "d conv2d filters=16 groups=16 kernel_size=3,3 padding=same q=A"
ALL = slice(None)
#: The first 9 filters of `a` are zero, or nothing reads their channels.
ZERO_FILTERS, UNREAD = {"a": slice(9)}, {"z": (ALL, slice(9))}
#: The layers after FIRST, the codes that are zero, the bias of `a`, and the filters of `a` that remain.
CASES = {
    "unread": (f"{DEPTHWISE}; {PADDED}", UNREAD, 0.3, 8),
    "folded": (POINTWISE, ZERO_FILTERS, 0.3, 8),
    "padding differs from the constant": (PADDED, ZERO_FILTERS, 0.3, 16),
    "padding equals the constant": (PADDED, ZERO_FILTERS, -0.3, 8),
    "padding varies the constant": (f"{DEPTHWISE}; {POINTWISE}", ZERO_FILTERS, 0.3, 16),
    "zero depthwise filters": (f"{DEPTHWISE}; {POINTWISE}", {"d": slice(4, 16)}, 0.3, 4),
    "feeds only removed filters": (
        f"b conv2d filters=8 kernel_size=1,1 q=A; {POINTWISE}",
        {"b": (slice(4), slice(12)), "z": (ALL, slice(4, 8))},
        0.3,
        4,
    ),
    "flattened": (
        "t activation activation=tanh q=A; u upsample2d upsample=bilinear kernel_size=2,2;"
        "p pooling2d pooling=average pool_size=3,3 stride=2,2 flatten=true; z fully_connected unit=5 q=B",
        ZERO_FILTERS,
        0.3,
        8,
    ),
    "mean": (
        "p pooling2d pooling=global_average flatten=true q=A; z fully_connected unit=5 q=B",
        ZERO_FILTERS,
        0.3,
        8,
    ),
    "all zero": (POINTWISE, {"a": ALL}, 0.3, 4),
    "two readers": (
        f"y conv2d filters=6 kernel_size=1,1 q=A; {POINTWISE} from=a; s addition from=y,z q=B",
        {"y": (ALL, slice(9)), "z": (ALL, slice(5, 16))},
        0.3,
        12,
    ),
    "residual": ("z conv2d filters=16 kernel_size=1,1 q=B; s addition from=a,z q=B", UNREAD, 0.3, 16),
    "output": (DEPTHWISE, ZERO_FILTERS, 0.3, 16),
}


def write_sparse_model(directory, layers, zeros, bias, settings=""):
    """Return the model file and its weights' sources. The last layer has one scale."""
    ini = write_ini(directory, format_model(f"{FIRST}; {layers}", settings))
    graph = compiled(ini).graph
    sources = create_sources(graph) | {"a:bias": array_source(np.full(16, bias))}
    for name, weight in graph.weights.items():
        if weight.has_int8_codes:
            codes = sources[name].codes(0, weight.size).view(np.int8).reshape(weight.shape).copy()
            codes[zeros.get(weight.owner, slice(0))] = 0
            scales = sources[name].checked_scales()
            scales = np.full_like(scales, scales[0]) if weight.owner == "z" else scales
            sources[name] = Encoding(weight.file_type, weight.shape).wrap(codes, scales)
    return ini, sources


@pytest.mark.parametrize("name", CASES)
def test_the_number_of_filters_that_remain(name, tmp_path):
    *case, expected_count = CASES[name]
    ini, sources = write_sparse_model(tmp_path, *case)
    model = compiled(ini)
    arena = plan_arena(model, platform_of("portable", 1), False, False, MemoryOptions(), "model", sources)
    calls = arena.schedule("infer").calls
    assert next(call for call in calls if call.layer == "a").kernel.geometry.filters == expected_count
    constants = {x.buffer.name for call in calls for x in call.reads if x.buffer.persistent}
    assert constants == arena.plan.compile_options.parameters.derived.keys()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "flattened")) for name in CASES]
)
def test_the_codes_stay_the_same(name, tmp_path):
    ini, sources = write_sparse_model(tmp_path, *CASES[name][:-1])
    weights = save_sources(tmp_path / "int8.safetensors", compiled(ini).graph, sources)
    project = export(ini, "--weights", weights).build()
    samples = draw_samples(project, 4)
    np.testing.assert_array_equal(project.infer(samples), infer_in_python(ini, weights, samples))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["portable", "host"])
def test_a_head_trains_on_a_pruned_body(target, tmp_path):
    layers = f"{POINTWISE} flatten=true; head fully_connected unit=3 activation=softmax; Optimizer sgd"
    ini, sources = write_sparse_model(tmp_path, layers, ZERO_FILTERS, 0.3, "loss=cross")
    weights = save_sources(tmp_path / "int8.safetensors", compiled(ini).graph, sources)
    project = export(ini, "--weights", weights, target=target).build()
    assert project.metadata["trains"]
    project.model("test")
    samples = draw_samples(project, 4)
    np.testing.assert_allclose(project.infer(samples), infer_in_python(ini, weights, samples), 1e-5)
