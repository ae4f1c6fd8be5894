"""The launches of a tiled matmul (kernels/gemm.h): the size of its tiles, and the splits of its depth."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from nntrainer_cli.engines.gpu.routines import divide_up, group_size
from nntrainer_cli.engines.registry import temporary
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.tensor import Tensor

#: The epilogue that leaves sums as they are.
PLAIN: dict[str, Any] = {
    "FUNCTION": "none_value",
    "scale": None,
    "shift": None,
    "residual": None,
    "gate": None,
}


def get_bf16_macros(bf16: bool) -> dict[str, Any]:
    return {"BF16_OPERANDS": True} if bf16 else {}


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    own_rows: int
    own_columns: int
    #: Relative to the best, on a compute unit that has enough groups to hide its waits.
    speed: float

    @property
    def threads(self) -> int:
        return self.rows // self.own_rows * (self.columns // self.own_columns)

    @property
    def local_bytes(self) -> int:
        return 2 * 4 * self.depth * (self.rows + self.columns + 8)


#: The speeds, and the costs below, were fitted to timings of the workloads' matmuls on an H100.
TILINGS = (
    Tiling(128, 128, 16, 8, 8, 1.0),
    Tiling(128, 64, 16, 8, 8, 0.74),
    Tiling(64, 64, 16, 8, 4, 0.88),
    Tiling(64, 64, 16, 4, 4, 0.76),
    Tiling(64, 32, 16, 4, 4, 0.71),
    Tiling(128, 16, 16, 4, 4, 0.42),
    Tiling(32, 32, 16, 4, 4, 0.57),
    Tiling(16, 16, 16, 4, 4, 0.1),
)
#: Of the groups on one compute unit, from which on it runs at full speed.
_BUSY_THREADS = 310
#: Costs, as the multiplications that one compute unit does in that time.
_LAUNCH_COST, _TILE_DEPTH_COST, _PART_COST = 2_300_000, 10, 23
#: The least depth of a split, and the scratch floats that the splits have for each compute unit.
_MIN_SPLIT_K_DEPTH, _CAPACITY_PER_UNIT = 64, 128 * 128


def _fitting(device: Device) -> Iterator[Tiling]:
    """Where local memory is only cache, as on a Mali or a CPU, registers are few too, and small tiles are best."""
    for tiling in TILINGS:
        small = tiling.own_rows * tiling.own_columns <= 16
        capacity = tiling.local_bytes <= device.local_bytes if device.local_bytes else small
        if capacity and tiling.threads <= device.group_threads:
            yield tiling


def choose(device: Device, m: int, n: int, k: int, matmul_count: int, max_splits: int) -> tuple[Tiling, int]:
    """The tiling and the number of splits that an estimate finds fastest."""

    def cost(choice: tuple[Tiling, int]) -> float:
        tiling, splits = choice
        tiles = matmul_count * divide_up(m, tiling.rows) * divide_up(n, tiling.columns)
        on_each_unit = divide_up(tiles * splits, device.units)
        busy = min(1.0, on_each_unit * tiling.threads / _BUSY_THREADS) ** 0.5
        depth = divide_up(divide_up(k, tiling.depth), splits) * tiling.depth + _TILE_DEPTH_COST
        adding = _LAUNCH_COST + _PART_COST * splits * matmul_count * m * n / device.units if splits > 1 else 0
        return float(on_each_unit * tiling.rows * tiling.columns * depth / (tiling.speed * busy) + adding)

    def choices(tiling: Tiling) -> Iterator[tuple[Tiling, int]]:
        tiles = matmul_count * divide_up(m, tiling.rows) * divide_up(n, tiling.columns)
        filling = (device.units * rounds // tiles for rounds in (0, 1, 2, 3, 4, 6, 8))
        return ((tiling, splits) for splits in sorted({max(1, min(count, max_splits)) for count in filling}))

    return min((choice for tiling in _fitting(device) for choice in choices(tiling)), key=cost)


def tiled(
    device: Device,
    routine: str,
    sizes: tuple[int, int, int],
    matmul_count: int,
    y: Tensor,
    epilogue: Mapping[str, Any],
    arguments: Mapping[str, Any],
) -> list[Launch]:
    """For so many `matmul_count` of these `sizes` (m, n, k), which together fill y.

    The scratch for splits is reserved whether or not they pay, and never grows as a size shrinks. A smaller batch, for
    which they may pay, so finds it in the plan of the full one.
    """
    m, n, k = sizes
    capacity = (
        min(k // _MIN_SPLIT_K_DEPTH * y.size, device.units * _CAPACITY_PER_UNIT)
        if k >= 2 * _MIN_SPLIT_K_DEPTH
        else 0
    )
    tiling, splits = choose(device, *sizes, matmul_count, capacity // y.size)
    reserved = temporary(capacity) if capacity else None
    parts = reserved if splits > 1 else None
    matmul = Launch(
        routine,
        groups=matmul_count * splits * divide_up(m, tiling.rows) * divide_up(n, tiling.columns),
        THREADS=tiling.threads,
        **dict(zip(("TILE_M", "TILE_N", "TILE_K", "OWN_M", "OWN_N"), tiling, strict=False)),
        WHOLE_Y=n % 4 == 0,
        splits=splits,
        y_size=y.size,
        y=parts or y,
        reserved=reserved,
        **(PLAIN if parts else epilogue),
        **arguments,
    )
    return [matmul, finish(device, parts, splits, y, epilogue)] if parts else [matmul]


def finish(device: Device, parts: Tensor, splits: int, y: Tensor, epilogue: Mapping[str, Any]) -> Launch:
    """Add up `parts` [shares, y.size], and end the sums in y."""
    width, threads = y.shape[-1], group_size(device)
    subgroup_size = min(threads, 1 if splits <= 16 else 16)
    return Launch(
        "finish.finish",
        groups=divide_up(y.size // width * divide_up(width, 4), threads // subgroup_size),
        THREADS=threads,
        subgroup_size=subgroup_size,
        WHOLE_Y=width % 4 == 0,
        rows=y.size // width,
        width=width,
        splits=splits,
        parts=parts,
        y=y,
        **epilogue,
    )
