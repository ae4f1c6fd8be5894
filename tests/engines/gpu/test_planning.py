"""Plans for a described device, and what happens without one. None of this needs a driver."""

import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nntrainer_cli.engines.gpu import devices
from nntrainer_cli.engines.gpu.tiles import choose
from nntrainer_cli.engines.target import Device, Target
from nntrainer_cli.errors import BudgetError, InputError
from nntrainer_cli.jobs.options import Options
from nntrainer_cli.jobs.workloads import plain_workload
from nntrainer_cli.memory.budget_check import check_machine
from nntrainer_cli.memory.plan import MemoryOptions, make_plan
from nntrainer_cli.memory.report import describe
from tests.support import ROOT, compiled, nntrainer

CARD = Device(0, "Big Card 9000", 80, 1024, 48 << 10, 16 << 30, 4 << 30)
PHONE = Device(1, "Phone G52", 2, 64, 0, 2 << 30, 1 << 29)
MLP = ROOT / "configs" / "fashion_mlp.ini"
MODELS = [*sorted(ROOT.glob("configs/*.ini")), *sorted(ROOT.glob("benchmarks/workloads/*.ini"))]


def plan_for(path, device, *modes, **memory_options):
    model = compiled(path)
    workload = replace(plain_workload(model, *modes or ["train"]), smaller_batches=1)
    return make_plan(model, workload, Target("opencl", 1, device=device), MemoryOptions(**memory_options))


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_no_shipped_model_leaves_the_device_and_a_smaller_batch_fits_its_plan(path):
    plan = plan_for(path, CARD, "train", "eval", "infer")
    for mode, rows in plan.schedules:
        for smaller in {rows, rows * 2 // 3 or 1, 1}:
            calls = plan.placement(mode, smaller).schedule.calls
            assert {call.kernel.name for call in calls if call.launches is None} == set()


@pytest.mark.parametrize(("workload", "max_launch_count"), [("mlp", 21), ("lenet", 41), ("lstm", 41)])
def test_launch_count_of_a_small_step(workload, max_launch_count):
    plan = plan_for(ROOT / "benchmarks" / "workloads" / f"{workload}.ini", replace(CARD, units=132))
    calls = plan.placement(*next(iter(plan.schedules))).schedule.calls
    assert sum(len(call.launches) for call in calls) <= max_launch_count


def test_tiles_suit_the_device_and_the_matmul():
    large, _ = choose(CARD, 4096, 4096, 4096, 1, 1000)
    assert (large.rows, large.columns) == (128, 128)
    assert choose(PHONE, 4096, 4096, 4096, 1, 1000)[0].threads <= PHONE.group_threads
    assert choose(CARD, 64, 64, 100_000, 1, 1000)[1] >= CARD.units // 2
    assert choose(CARD, 64, 64, 100_000, 1, 0)[1] == 1


@given(st.lists(st.tuples(st.integers(0, 400), st.integers(1, 100)), min_size=1), st.integers(100, 300))
def test_every_tensor_lies_whole_in_its_piece(spans, limit):
    spans.append((0, 1))
    pieces = replace(CARD, allocation_bytes=limit).chunks(max(map(sum, spans)), spans)
    assert all(0 < size <= limit for _, size in pieces)
    for offset, size in spans:
        start, piece_bytes = max(piece for piece in pieces if piece[0] <= offset)
        assert offset + size <= start + piece_bytes


@pytest.mark.parametrize("limit_mib", [4096, 100, 40])
def test_device_and_host_bytes_lie_within_the_predicted_peak(limit_mib):
    path, device = ROOT / "benchmarks/workloads/resnet18.ini", replace(CARD, allocation_bytes=limit_mib << 20)
    report = describe(plan_for(path, device))
    assert report.arena_bytes <= report.device_bytes <= report.predicted_peak_rss_bytes - report.host_bytes
    assert (report.overhead_bytes["cuts in the arena"] > 0) == (limit_mib < 4096)
    assert report.host_bytes < 100 << 20


def test_a_budget_is_met_by_recomputing():
    path = ROOT / "benchmarks/workloads/transformer.ini"
    free = plan_for(path, CARD)
    held = plan_for(path, CARD, budget_bytes=free.layout.predicted_peak_rss_bytes - (40 << 20))
    assert held.fits and held.layout.savings().recomputed_calls
    assert held.device_bytes + held.host_bytes <= held.memory_options.budget_bytes


def test_what_a_device_cannot_do_is_rejected(tmp_path):
    with pytest.raises(InputError, match="cannot swap"):
        plan_for(MLP, CARD, swap=tmp_path)
    with pytest.raises(BudgetError, match=r"'hidden' needs 196.0 KiB for image:input, .* can have 64.0 KiB"):
        plan_for(MLP, replace(CARD, allocation_bytes=64 << 10))
    with pytest.raises(BudgetError, match=r"on 'Big Card 9000', which has 1.0 MiB"):
        check_machine(plan_for(MLP, replace(CARD, memory_bytes=1 << 20)))


def test_a_device_is_chosen_by_number_or_name(monkeypatch):
    twin = replace(CARD, number=2)
    monkeypatch.setattr(devices, "list_devices", lambda _: [CARD, PHONE, twin])
    assert [devices.find_device("opencl", name) for name in (None, "2", " phone ", "G52")] == [
        CARD,
        twin,
        PHONE,
        PHONE,
    ]
    for name, problem in (("9000", "2 OpenCL devices match"), ("5", "no OpenCL device matches")):
        assert f"{problem} '{name}'" in nntrainer("inspect-memory", MLP, "--device", name, status=2).err
    assert nntrainer("inspect-memory", MLP, "--device", "phone", "--json").json["device"] == PHONE.name
    assert "OpenCL device 1: Phone G52 (2.0 GiB)" in nntrainer("--version").out
    assert (
        "is for the opencl engine"
        in nntrainer("train", MLP, "--device", 0, "--engine", "numpy", status=2).err
    )


def test_a_layer_that_asks_for_a_device_keeps_the_number_of_threads(monkeypatch):
    monkeypatch.setattr(devices, "list_devices", lambda _: [CARD])
    target = Options(threads=37).target(compiled(MLP, {"hidden.engine": "gpu"}))
    assert (target.device, target.threads) == (CARD, 37)


@pytest.mark.parametrize("engine", devices.API_NAMES)
def test_without_the_extra(monkeypatch, engine):
    for name, module in [("opencl", "pyopencl")]:
        monkeypatch.setitem(sys.modules, module, None)
        monkeypatch.delitem(sys.modules, f"nntrainer_cli.engines.gpu.drivers.{name}", raising=False)
    [line] = nntrainer("train", MLP, "--smoke", "--engine", engine, status=2).err.splitlines()
    assert f'pip install ".[{engine}]"' in line
    assert f"No {devices.API_NAMES[engine]} device" in nntrainer("--version").out
    asking = nntrainer("train", MLP, "--smoke", "--set", "hidden.engine=gpu", "--json")
    assert asking.json["engine"] not in devices.API_NAMES
    assert "warning: the layer 'hidden' has engine = gpu, but the model runs on the CPU" in asking.err
