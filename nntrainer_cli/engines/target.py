"""The machine that a plan is made for."""

from collections.abc import Iterable
from dataclasses import dataclass

from nntrainer_cli.system import overheads

#: The vector instruction sets of the native engine. Each fixes the kernels' vector width and block sizes.
INSTRUCTION_SETS = ("avx512", "avx2", "neon", "baseline")
#: What stands for one in a plan for a microcontroller, which has neither vectors nor a cache. It is only exported.
PORTABLE = "portable"


@dataclass(frozen=True)
class Device:
    """A GPU, or whatever else an OpenCL driver offers."""

    #: Its place in the list that `--version` shows.
    number: int
    name: str
    units: int
    #: The most threads in a group.
    group_threads: int
    #: The fast memory that a group shares; 0 where that is only cache.
    local_bytes: int
    memory_bytes: int
    #: The most that one allocation may have.
    allocation_bytes: int

    def chunks(self, size_bytes: int, spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
        """The allocations, as offsets and sizes, for a pool with tensors at these offsets and of these sizes.

        Each tensor lies whole in the last piece that starts at or before it. Pieces overlap where a tensor reaches
        past the start of the next one: two tensors that share bytes never live at the same time.
        """
        if size_bytes <= self.allocation_bytes:
            return [(0, max(size_bytes, 1))]
        chunks, start, end = [], 0, 0
        for offset, span_bytes in sorted(spans, key=lambda span: (span[0], -span[1])):
            if offset + span_bytes - start > self.allocation_bytes:
                chunks.append((start, end - start))
                start = offset
            end = max(end, offset + span_bytes)
        return [*chunks, (start, end - start)]


@dataclass(frozen=True)
class Target:
    """A description: planning reads this, and never looks at the machine that it runs on."""

    engine: str
    threads: int
    #: Of the native engine.
    instruction_set: str = ""
    page_bytes: int = 4096
    #: The resident memory of the interpreter and its libraries.
    process_bytes: int = overheads.PROCESS_BYTES
    #: Of the GPU engines. The arena then lies there, and not in the process.
    device: Device | None = None
