"""What the recurrent, attention and normalisation layers compute where the conformance data is silent."""

import numpy as np
import pytest

from nntrainer_cli.errors import InputError
from tests.layers.cases import Case

CELL = "1:1:3 1:1:200 1:1:200"


def outputs(probe):
    probe.run()
    return [y.copy() for y in probe.outputs]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["rnn", "lstm", "gru"])
def test_the_schedule_does_not_grow_with_the_sequence(kind):
    probes = [Case(kind, "unit=2", f"1:{steps}:3").probe(1) for steps in (2, 500)]
    assert len({len(probe.program.schedule.calls) for probe in probes}) == 1


def test_the_dropped_output_is_also_the_next_state(engine):
    keys = "unit=50 dropout_rate=0.25 return_sequences=true disable_bias=true"
    probe = Case("rnn", keys, "1:6:3").probe(4, engine=engine)
    [y], state = outputs(probe), np.zeros((4, 1, 50))
    for time in range(6):
        sums = probe.inputs[0][:, :, time] @ probe.weight("layer:weight_ih") + state @ probe.weight(
            "layer:weight_hh"
        )
        state = y[:, :, time]
        assert_close(state, np.tanh(sums) / 0.75 * (state != 0))
    assert 0.2 < np.mean(y == 0) < 0.3
    assert len({row.tobytes() for row in (y == 0).reshape(-1, 50)}) == 24, "a mask for each sample and step"


def test_a_bidirectional_last_step_is_the_last_row_of_the_sequence(engine):
    last, whole = (
        Case("lstm", f"unit=5 bidirectional=true return_sequences={flag}", "1:4:3").probe(3, engine=engine)
        for flag in ("false", "true")
    )
    for name in whole.graph.weights:
        last.set_weight(name, whole.weight(name))
    assert_close(outputs(last)[0], outputs(whole)[0][:, :, -1:])


def test_zoneout_keeps_previous_values_at_its_rates(engine):
    keys = "unit=200 max_timestep=1 timestep=0 hidden_state_zoneout_rate=0.2 cell_state_zoneout_rate=0.7"
    probe = Case("zoneout_lstmcell", keys, CELL, outputs=2).probe(5, engine=engine)
    plain = outputs(Case("lstmcell", "unit=200", CELL, outputs=2).probe(5, engine=engine))
    for y, old, new, rate in zip(outputs(probe), probe.inputs[1:], plain, (0.2, 0.7), strict=True):
        assert_close(y, np.where(y == old, old, new))
        assert abs(np.mean(y == old) - rate) < 0.05


def test_zoneout_under_test_reads_the_masks_of_its_timestep():
    case = Case("zoneout_lstmcell", "unit=200 max_timestep=2 timestep=1 test=true", CELL, outputs=2)
    probe, takes_new = case.probe(3), np.arange(200) % 3 == 0
    probe.set_weight("layer:hidden_state_zoneout_mask", [~takes_new, takes_new])
    probe.set_weight("layer:cell_state_zoneout_mask", [takes_new, ~takes_new])
    h, c = outputs(probe)
    assert ((h != probe.inputs[1]) == takes_new).all() and ((c == probe.inputs[2]) == takes_new).all()


@pytest.mark.parametrize("key", ["causal", "causal_mask"])
@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (5, 9), (60, 7)])
def test_causal_equals_a_triangular_mask(key, queries, keys, engine):
    inputs, results = f"1:{queries}:4 1:{keys}:3 1:{keys}:5 1:{queries}:{keys}", []
    for causal in (True, False):
        probe = Case("multi_head_attention", f"num_heads=2 {key}={causal}", inputs).probe(2, engine=engine)
        probe.inputs[3][...] = 0 if causal else np.where(np.tri(queries, keys), 0, -np.inf)
        results.append([*outputs(probe), *map(probe.input_gradient, range(4))])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def test_a_query_that_sees_no_key_gives_the_bias_and_takes_no_gradient(engine):
    keys = "num_heads=2 return_attention_weight=after"
    probe = Case("multi_head_attention", keys, "1:3:4 1:5:4 1:5:4 2:3:5", outputs=2).probe(2, engine=engine)
    probe.inputs[3][0, :, 1] = -np.inf
    y, weights = outputs(probe)
    assert_close(y[0, 0, 1], probe.weight("layer:fc_bias"))
    assert_close(weights.sum(axis=3), [[[1, 0, 1]], [[1, 1, 1]]])
    assert not probe.input_gradient(0)[0, 0, 1].any()
    assert all(np.isfinite(probe.weight_gradient(name)).all() for name in probe.graph.weights)


def test_the_weights_after_dropout_are_those_that_made_the_output(engine):
    keys = "dropout_rate=0.5 return_attention_weight=after disable_bias=true"
    probe = Case("multi_head_attention", keys, "1:40:4 1:21:4 1:21:4", outputs=2).probe(3, engine=engine)
    y, weights = outputs(probe)
    assert 0.45 < np.mean(weights == 0) < 0.55
    assert_close(
        y, weights @ probe.inputs[2] @ probe.weight("layer:value_fc_weight") @ probe.weight("layer:fc_weight")
    )


def test_attention_stores_no_score_matrix(engine):
    probe = Case("multi_head_attention", "dropout_rate=0.1", "1:4096:4 1:4096:4 1:4096:4").probe(
        1, engine=engine
    )
    largest = max(t.buffer.size_bytes for call in probe.program.schedule.calls for t in call.writes)
    assert largest <= probe.inputs[0].nbytes


@pytest.mark.parametrize("axes", [(3,), (2, 1, 2), (0,), (0, 3)])
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_normalization_over_any_axes(kind, axes, engine):
    probe = Case(f"{kind}_normalization", f"axis={','.join(map(str, axes))} epsilon=0.1").probe(
        3, engine=engine
    )
    x, axes = probe.inputs[0], tuple(set(axes))
    x = x - x.mean(axes, keepdims=True) if kind == "layer" else x
    expected = x / np.sqrt((x * x).mean(axes, keepdims=True) + 0.1) * probe.weight("layer:gamma")
    assert_close(outputs(probe)[0], expected + (probe.weight("layer:beta") if kind == "layer" else 0))


MISTAKES = {
    Case("lstm", "unit=2"): "its input is 2:3:4; expected one channel",
    Case("grucell", "unit=2", "1:3:4 1:1:2"): "its input x is 1:3:4; expected one step",
    Case("lstmcell", "unit=2", "1:1:4 1:1:2 1:1:3"): "unit = 2: its state c is 1:1:3; expected 1:1:2",
    Case("zoneout_lstmcell", "unit=200 max_timestep=2 timestep=2", CELL): "timestep = 2: expected less than",
    Case("attention", "", "1:3:4 1:5:6"): "which is also the key, is 1:5:6; expected 1:5:4",
    Case("attention", "", "1:3:4 1:5:4 1:6:4"): "its key (input 3) is 1:6:4; expected 1:5:4",
    Case("multi_head_attention", "num_heads=3", "1:3:4 1:5:4 1:5:4"): "num_heads = 3: does not divide",
    Case("multi_head_attention", "", "1:3:4 1:5:4 1:6:4"): "its value (input 3) is 1:6:4; expected 1:5:4",
    Case("multi_head_attention", "", "1:3:4 1:5:4 1:5:4 1:5:3"): "is 1:5:3; expected 1:3:5 or 1:1:5",
    Case(
        "mol_attention", "unit=2 mol_k=3", "1:1:4 1:5:4 1:1:2"
    ): "its state (input 3) is 1:1:2; expected 1:1:3",
    Case("positional_encoding", "max_timestep=2"): "max_timestep = 2: expected at least 3",
    Case("layer_normalization"): "needs the key 'axis'",
    Case("rms_normalization", "axis=1,4"): "axis = 1,4: expected at least 0 and at most 3",
}


@pytest.mark.parametrize("case", MISTAKES, ids=str)
def test_mistake(case):
    with pytest.raises(InputError, match=r"model\.ini:\d+: \[layer\]") as error:
        case.probe(1)
    assert MISTAKES[case] in str(error.value)
