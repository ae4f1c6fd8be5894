"""What a job asks of a plan."""

from dataclasses import dataclass, replace

from nntrainer_cli.compiler.options import Mode
from nntrainer_cli.memory.layout import Key
from nntrainer_cli.system.memory_estimate import MemoryOverhead


@dataclass(frozen=True)
class Workload:
    #: The schedules that the job runs. The first is the main one: reports show it, and its time is what counts.
    modes: tuple[Mode, ...]
    #: The samples of one update, over all processes.
    batch_size: int
    #: The most samples that are run at once, over all processes. Only `micro_batch` makes it less than the batch.
    micro_batch_size: int
    ranks: int = 1
    #: The labels that could be fed as class ids, but for which the data has a probability for each class.
    dense_labels: frozenset[str] = frozenset()
    #: Whether updates run the layers as inference does: with stored statistics, no dropout and no class weights.
    inference_layers: bool = False
    #: How many batch sizes below the full one, such as that of a last batch, each mode keeps ready at a time.
    smaller_batches: int = 0
    #: For variable-length batches: how many token capacities below the full one each mode also keeps ready.
    token_capacity_count: int = 0
    #: Smaller batches that have other calls than the full one, and are planned on their own.
    unlike: tuple[Key, ...] = ()
    #: For a language model, whose rows are tokens: the most tokens that one run of a schedule takes.
    tokens: int = 0
    #: The tokens that each slot of its KV cache holds, which is the context length of generation.
    cache_length: int = 0
    #: The slots of the KV cache: the number of sequences that are generated at a time.
    slot_count: int = 1
    #: Whether each recurrent state has a second entry for each slot, from which a later prompt can restore it.
    keeps_snapshots: bool = False
    #: A batch up to this size gets a second buffer, to be read into while the step runs.
    prefetch_limit_bytes: float = 0
    #: The memory of one thread that decodes files, or 0 if there are none to decode. The threads are optional.
    worker_bytes: int = 0
    #: The most of them that the data can use. None is one for each of the target's threads.
    max_worker_count: int | None = None
    #: What the job needs outside the arena.
    memory_overheads: tuple[MemoryOverhead, ...] = ()

    @property
    def trains(self) -> bool:
        return self.modes[0] in ("train", "accumulate")

    @property
    def micro_batch(self) -> int | None:
        """The size of the parts that a training batch is run in; None if it is run whole."""
        return self.micro_batch_size if self.modes[0] == "accumulate" else None

    @property
    def rows(self) -> int:
        """The most samples that one run of a schedule takes in this process."""
        return self.tokens or -(-self.micro_batch_size // self.ranks)

    @property
    def spare_bytes(self) -> int:
        """Room behind the transient pool, for scratch that a smaller batch needs and the full one does not."""
        return 384 << 10 if any(map(self.smaller_sizes, self.planned())) else 0

    def needing(self, *memory_overheads: MemoryOverhead) -> Workload:
        return replace(self, memory_overheads=(*self.memory_overheads, *memory_overheads))

    def planned(self) -> list[Key]:
        return [*((mode, 0 if mode == "apply" else self.rows) for mode in self.modes), *self.unlike]

    def smaller_sizes(self, key: Key) -> int:
        """How many programs for fewer samples or tokens than the planned schedule `key` may be bound at a time."""
        mode, rows = key
        if rows != self.rows:
            return 0
        if self.tokens:
            return self.token_capacity_count
        # A full batch too may end in a smaller part, and give some ranks a smaller share.
        uneven_micro_batch = mode == "accumulate" and self.batch_size % self.micro_batch_size > 0
        uneven_shard = mode in ("train", "accumulate") and self.micro_batch_size % self.ranks > 0
        batch_size_count = min(self.smaller_batches + uneven_micro_batch + uneven_shard, rows - 1)
        return batch_size_count + self.token_capacity_count
