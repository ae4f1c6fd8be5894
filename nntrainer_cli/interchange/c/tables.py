"""The generated sources: the plan and the weights as constant tables."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from nntrainer_cli.compiler.options import Mode
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.data.features.column_transforms import EncodeColumns
from nntrainer_cli.data.features.transforms import Destandardize, find_transform
from nntrainer_cli.data.sections.model_features import get_model_transforms
from nntrainer_cli.interchange.c import text
from nntrainer_cli.interchange.c.arena import ExportedArena
from nntrainer_cli.interchange.c.body import (
    BODY_KEY,
    BODY_MODE,
    format_embedding_buffers,
    list_embedding_parts,
)
from nntrainer_cli.interchange.c.calls import Value
from nntrainer_cli.interchange.c.decisions import list_head_rules
from nntrainer_cli.interchange.c.input_buffers import InputBuffer, generate_table_lines, get_input_buffers
from nntrainer_cli.interchange.c.rates import rate_lines
from nntrainer_cli.interchange.c.self_test import expectation, get_tolerance
from nntrainer_cli.interchange.c.start import StoredWeights
from nntrainer_cli.jobs.predictions import Decoder
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.runtime.run import Start
from nntrainer_cli.tasks.outputs import OutputOptions
from nntrainer_cli.training.trainer import first_loss_scale

_FIELDS: Mapping[Mode, tuple[str, int]] = {
    "infer": ("predict", 0),
    "train": ("train", 1),
    "accumulate": ("train", 1),
    "apply": ("apply", 2),
    "score": ("score", 3),
    BODY_MODE: ("body", 4),
}


def format_place(where: Value, first: int, size_bytes: int) -> str:
    if isinstance(where, str):
        return f"{{(const char *){where} + {first}, 0, {size_bytes}}}"
    return f"{{NULL, {int(where) + first}, {size_bytes}}}"


class Tables:
    """`start` has the weights, the preprocessing and the progress that the exported model begins with."""

    def __init__(self, prefix: str, arena: ExportedArena, start: Start, seed: int) -> None:
        self.prefix, self.arena, self.start, self.seed = prefix, arena, start, seed
        self.stored = start.preprocessing or Preprocessing()
        self.transforms = get_model_transforms(arena.plan.model.data, self.stored)
        self.table = find_transform(self.transforms.inputs[0], EncodeColumns)
        decoder = Decoder(arena.plan.model, self.stored, OutputOptions())
        self.task, self.classes = arena.plan.model.bind_output_tasks(self.stored)[0], decoder.class_names
        self.rules = list_head_rules(arena.plan.model.bind_output_tasks(self.stored))
        self.inputs, self.labels = get_input_buffers(
            arena.plan, self.transforms, decoder.task.labels_are_inputs
        )
        self.prediction_inputs = [
            replace(each, codes=codes)
            for each, codes in zip(self.inputs, arena.boundary.inputs, strict=False)
        ]
        self.body_inputs = [
            replace(each, codes=codes)
            for each, codes in zip(self.inputs, arena.boundary.body_inputs, strict=False)
        ]
        self.embedding_parts = list_embedding_parts(arena.plan.schedules.get(BODY_KEY))
        training_buffers = [*(self.body_inputs or self.inputs), *self.labels]
        self.expected = expectation(arena.plan, start, seed, self.prediction_inputs, training_buffers)
        self.weights = StoredWeights(arena.plan, start, seed)
        self.values = self.weights.values

    @cached_property
    def initial(self) -> list[Tensor]:
        """What `init` puts into the arena, which is also what the weight file holds."""
        persistent = self.arena.persistent
        tensors = persistent.state + (persistent.fixed if persistent.from_file else [])
        return [tensor for tensor in tensors if self.values[tensor.buffer].any()]

    @cached_property
    def constants(self) -> list[Tensor]:
        return [] if self.arena.persistent.from_file else self.initial + self.arena.persistent.fixed

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.buffer.size_bytes for tensor in self.constants or self.initial)

    def _name(self, tensor: Tensor) -> str:
        return f"{self.prefix}_{self.arena.persistent.constants[tensor.buffer]}"

    def locate(self, tensor: Tensor, first: int, size_bytes: int) -> str:
        offset = self.arena.persistent.offsets.get(tensor.buffer)
        return format_place(self._name(tensor) if offset is None else offset, first, size_bytes)

    def _declaration(self, tensor: Tensor) -> str:
        return f"const {'float' if tensor.dtype == np.float32 else 'uint8_t'} {self._name(tensor)}[]"

    def declarations(self) -> Iterator[str]:
        return (f"extern {self._declaration(tensor)};" for tensor in self.constants)

    def weights_lines(self) -> Iterator[str]:
        yield "/* The weights, in the order of axes that the kernels read. Those that train are copied to the arena. */"
        yield '#include "plan.h"\n'
        for tensor in self.constants:
            values = self.values[tensor.buffer]
            is_float = tensor.dtype == np.float32
            items = map(text.single, values.view(np.float32)) if is_float else map(str, values.tolist())
            yield from text.array(f"_Alignas(16) {self._declaration(tensor)}", items, 7 if is_float else 22)

    def _checksum(self, tensors: Sequence[Tensor], so_far: int = 0) -> int:
        for tensor in tensors:
            so_far = zlib.crc32(self.values[tensor.buffer].data, so_far)
        return so_far

    def _fingerprint(self) -> int:
        """Of all that gives a state block its meaning. The batch size, the target and the rate are no part of it."""
        persistent = self.arena.persistent
        standardizations = [input_buffer.standardize for input_buffer in (*self.inputs, *self.labels)]
        scalings = [(each.scale, each.mean, each.std) for each in standardizations]
        shapes = [(tensor.buffer.name, tensor.shape) for tensor in persistent.state]
        metadata = shapes, scalings, tuple(self.classes)
        fixed = [tensor for tensor in persistent.fixed if tensor.buffer.kind == "weight"]
        checksum = zlib.crc32(ascii(metadata).encode())
        parameters = self.arena.plan.compile_options.parameters
        # Derived constants differ between targets, so their sources stand for them.
        fixed = [tensor for tensor in fixed if tensor.buffer.name not in parameters.derived]
        if self.arena.plan.compile_options.int8:
            quantizations = [tuple(node.quantization or ()) for node in self.arena.plan.model.graph.nodes]
            checksum = zlib.crc32(ascii(quantizations).encode(), checksum)
            for weight in parameters.source_weights.values():
                checksum = zlib.crc32(self.weights.read_source(weight), checksum)
        return self._checksum(fixed, checksum)

    def plan_lines(self) -> Iterator[str]:
        prefix, arena, persistent = self.prefix, self.arena, self.arena.persistent
        yield "/* The plan: each call of a kernel, with the layer that it belongs to. plan.h explains the columns. */"
        yield '#include "plan.h"\n'
        yield from (f"extern const Kernel {prefix}_{name}_kernel;" for name in sorted(arena.routines()))
        yield from self.declarations()
        yield ""
        fields = [f".control = {persistent.control}, .seed = {text.double(self.seed)}"]
        for mode, entries in arena.tables.items():
            name, number = _FIELDS[mode]
            if entries:
                yield f"static const Call {name}_calls[] = {{"
                yield from (line for entry in entries for line in entry.lines(prefix))
                yield "};\n"
            calls = f"{name}_calls, COUNT({name}_calls)" if entries else "NULL, 0"
            fields.append(f".{name} = {{{calls}, {number}, {arena.bound[mode][0]}, {arena.bound[mode][1]}}}")
        lists = self._lists()
        for (kind, name, count), items in lists.items():
            if items:
                yield from text.array(f"static const {kind} {name}[]", items)
                fields.append(f".{name} = {name}" + f", .{count} = COUNT({name})" * bool(count))
        if self.transforms.output and (index := arena.plan.model.graph.find_label_output()):
            fields.append(f".label_output = {index}")
        if persistent.from_file:
            fields.append(f".file_checksum = {self._checksum(self.initial):#x}")
        if arena.plan.workload.trains:
            fields += self._training_fields()
            yield from rate_lines(arena.plan.model.rate_schedule, prefix)
        yield from generate_table_lines(self.transforms.inputs[0], prefix)
        if self.classes:
            yield from text.array(f"const char *const {prefix}_classes[]", map(text.string, self.classes))
        yield from text.array(
            f"const Plan {prefix}_plan", [*fields, f".tolerance = {get_tolerance(arena.plan)}"]
        )

    def _positions(self, mode: Mode) -> dict[str, Tensor]:
        """The input buffer of a language model that the library fills by itself."""
        input_buffers = self.arena.schedule(mode).input_buffers if self.arena.plan.workload.tokens else ()
        return {t.buffer.name: t for t in input_buffers if t.buffer.name == "positions"}

    def _input_buffer_entries(
        self, mode: Mode, input_buffers: Sequence[InputBuffer], skipped_count: int = 0
    ) -> list[str]:
        tensors = self.arena.schedule(mode).input_buffers[skipped_count:]
        tensors = [t for t in tensors if t not in self._positions(mode).values()]
        return [
            replace(input_buffer, is_streamed=t.dtype == np.uint8).entry(self.arena.place(mode, t))
            for input_buffer, t in zip(input_buffers, tensors, strict=True)
        ]

    def _list_sample_entries(self, mode: Mode) -> list[str]:
        """Return the entries of a sample's inputs, or of its embedding, and then those of its labels."""
        if not self.embedding_parts:
            return self._input_buffer_entries(mode, [*self.inputs, *self.labels])
        parts = self.arena.schedule(mode).input_buffers[: len(self.embedding_parts)]
        assert [t.buffer.size_bytes // t.shape[0] for t in parts] == self.embedding_parts
        entries = format_embedding_buffers(self.embedding_parts, [self.arena.place(mode, t) for t in parts])
        return entries + self._input_buffer_entries(mode, self.labels, len(parts))

    def _lists(self) -> dict[tuple[str, str, str], list[str]]:
        """By their type, their name and the field that counts them."""
        arena, offsets, workload = self.arena, self.arena.persistent.offsets, self.arena.plan.workload
        lists = {
            ("Place", "initial", "initial_count"): [
                text.braces(
                    [self._name(t) if self.constants else "NULL", offsets[t.buffer], t.buffer.size_bytes]
                )
                for t in self.initial
            ],
            ("Expected", "expected", "expected_count"): [
                text.braces([number, at, text.single(value)]) for number, at, value in self.expected.outputs
            ],
        }
        if workload.trains:
            lists["Place", "early", "early_count"] = [
                self.locate(t, 0, t.buffer.size_bytes) for t in arena.persistent.early
            ]
            lists["InputBuffer", "input_buffers", "input_buffer_count"] = self._list_sample_entries(
                workload.modes[0]
            )
        if "score" in arena.tables:
            lists["InputBuffer", "score_feeds", ""] = self._list_sample_entries("score")
        if self.embedding_parts:
            lists["InputBuffer", "body_inputs", ""] = self._input_buffer_entries(BODY_MODE, self.body_inputs)
            lists["Place", "body_outputs", ""] = [
                format_place(arena.place(BODY_MODE, y), 0, y.buffer.size_bytes)
                for y in arena.schedule(BODY_MODE).results.values()
            ]
        if "infer" in arena.tables:
            outputs = list(arena.schedule("infer").results.values())
            lists["InputBuffer", "inputs", "input_count"] = self._input_buffer_entries(
                "infer", self.prediction_inputs
            )
            lists["Output", "outputs", "output_count"] = [
                text.braces(
                    [format_place(arena.place("infer", y), 0, y.buffer.size_bytes), y.size]
                    + ([codes.format_entry()] if codes else [])
                )
                for y, codes in zip(outputs, arena.boundary.outputs, strict=True)
            ]
            index = arena.plan.model.graph.find_label_output()
            if index is not None and (inverse := find_transform(self.transforms.output, Destandardize)):
                mean, std = (np.resize(values, outputs[index].size) for values in (inverse.mean, inverse.std))
                lists["double", "label_mean", ""] = list(map(text.double, mean))
                lists["double", "label_std", "label_statistics"] = list(map(text.double, std))
        return lists

    def _training_fields(self) -> list[str]:
        plan, expected = self.arena.plan, self.expected
        mode = plan.workload.modes[0]
        ends = self.arena.schedule(mode).results | self._positions(mode)
        places = [
            f".{name} = {self.arena.place(mode, ends[name])}"
            for name in ("loss", "penalty", "positions")
            if name in ends
        ]
        places.append(f".guard_state = {self.arena.persistent.guard_state}")
        places.append(f".label_index = {len(self.embedding_parts or self.inputs)}")
        places += [f".embeddings = {self.arena.persistent.embeddings}"] if self.embedding_parts else []
        if "score" in self.arena.tables:
            results = self.arena.schedule("score").results
            names = {"scored0": "scored", "loss": "score_loss", "penalty": "score_penalty"}
            places += [
                f".{field} = {self.arena.place('score', results[name])}"
                for name, field in names.items()
                if name in results
            ]
            places.append(f".guard_batch = {self.arena.persistent.guard_batch}")
        scale = first_loss_scale(plan.model.settings) if plan.compile_options.scaled else 0
        return [
            ", ".join([f".micro_batch_size = {plan.workload.rows}", *places]),
            f".backup = {self.arena.persistent.backup}, .fingerprint = {self._fingerprint():#x}",
            f".iteration = {self.start.progress.iteration}, .loss_scale = {text.double(scale)}",
            f".test_samples = {expected.samples}",
            f".first_loss = {expected.losses[0]!r}, .second_loss = {expected.losses[1]!r}",
        ]
