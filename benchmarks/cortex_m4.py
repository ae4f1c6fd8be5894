"""Links an exported C project for a Cortex-M4, calls its functions in Unicorn, and counts their instructions.

A count is exact and the same on any machine, but it is not a time. Needs make, cc, arm-none-eabi-gcc and newlib.
"""

import ctypes
import re
import tempfile
from ast import literal_eval
from functools import cache
from pathlib import Path

import numpy as np
import unicorn
from unicorn import arm_const
from unicorn.unicorn_py3.unicorn import uclib

from benchmarks.processes import run_command
from nntrainer_cli.ops.int8 import Quantization

CORTEX_M4 = "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16"
FLASH_BYTES, RAM_BYTES, STACK_BYTES = 8 << 20, 16 << 20, 64 << 10
#: The stack is at the start of RAM, so that an overflow faults.
RAM_START = 0x2000_0000
STACK_TOP = RAM_START + STACK_BYTES
RETURN_ADDRESS = FLASH_BYTES - 2
STACK_PAINT = b"\xa5"
LINKER_SCRIPT = f"""SECTIONS {{
    .text 0x100 : {{ *(.text*) code_end = .; *(.rodata*) *(.ARM.exidx*) . = ALIGN(4); }}
    data_in_flash = .;
    .data {STACK_TOP} : AT(data_in_flash) {{ *(.data*) . = ALIGN(4); data_end = .; }}
    .bss data_end (NOLOAD) : {{ *(.bss*) *(COMMON) bss_end = .; }}
}}"""
FLASH_START = 0x100


@cache
def load_block_hook():
    with tempfile.TemporaryDirectory() as directory:
        library, source = Path(directory, "counter.so"), Path(__file__).with_name("instruction_counter.c")
        run_command("cc", "-O2", "-shared", "-fPIC", source, "-o", library)
        return ctypes.CDLL(library).count_block


def link_firmware(elf_path, inputs, entry_points, flags=CORTEX_M4):
    """Link `inputs` (sources, objects, archives and options), keeping only what `entry_points` need."""
    script = elf_path.with_suffix(".ld")
    script.write_text(LINKER_SCRIPT)
    roots = [f"-Wl,--require-defined={name}" for name in entry_points]
    options = "--specs=nano.specs", "-nostartfiles", "-Wl,--gc-sections,--entry=0", "-T", script
    run_command("arm-none-eabi-gcc", *flags.split(), *inputs, "-lm", *options, *roots, "-o", elf_path)
    return elf_path


class Emulator:
    """A Cortex-M4 with the program at `elf_path`, from `link_firmware`, in its flash."""

    def __init__(self, elf_path):
        rows = [line.split() for line in run_command("arm-none-eabi-nm", "-n", elf_path).stdout.splitlines()]
        rows = [row for row in rows if len(row) == 3]
        self.symbols = {name: int(address, 16) for address, _, name in rows}
        self._functions = [(int(address, 16), name) for address, kind, name in rows if kind in "tTW"]
        run_command("arm-none-eabi-objcopy", "-O", "binary", elf_path, elf_path.with_suffix(".bin"))
        image = bytes(FLASH_START) + elf_path.with_suffix(".bin").read_bytes()
        self.flash_bytes = len(image) - FLASH_START
        self.code_bytes = self.symbols["code_end"] - FLASH_START
        self.static_bytes = self.symbols["bss_end"] - STACK_TOP
        self._free_address = self.symbols["bss_end"]

        self.cpu = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB | unicorn.UC_MODE_MCLASS)
        self.cpu.ctl_set_cpu_model(arm_const.UC_CPU_ARM_CORTEX_M4)
        self.cpu.mem_map(0, FLASH_BYTES, unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC)
        self.cpu.mem_map(RAM_START, RAM_BYTES, unicorn.UC_PROT_READ | unicorn.UC_PROT_WRITE)
        self.cpu.mem_write(0, image)
        self.cpu.mem_write(STACK_TOP, image[self.symbols["data_in_flash"] :])

        self._code = np.frombuffer(image, np.uint16, self.symbols["code_end"] // 2)
        #: How often the last call ran the instruction at each halfword of the code.
        self.counts = np.zeros(len(self._code), np.uint64)
        self._counter = (ctypes.c_void_p * 2)(self._code.ctypes.data, self.counts.ctypes.data)
        hook = ctypes.byref(ctypes.c_size_t()), unicorn.UC_HOOK_BLOCK, load_block_hook(), self._counter
        if uclib.uc_hook_add(self.cpu._uch, *hook, ctypes.c_uint64(0), ctypes.c_uint64(2 * len(self._code))):
            raise RuntimeError("uc_hook_add failed")

    def allocate(self, contents):
        """Copy `contents` (bytes or an array) to unused RAM, and return its address, a multiple of 64."""
        contents = bytes(contents) if isinstance(contents, bytes) else contents.tobytes()
        address = (self._free_address + 63) // 64 * 64
        self.cpu.mem_write(address, contents)
        self._free_address = address + len(contents)
        return address

    def read_array(self, address, dtype, count):
        return np.frombuffer(self.cpu.mem_read(address, count * np.dtype(dtype).itemsize), dtype)

    def call_function(self, name, *arguments):
        """Call `name` with integers and addresses, and return its integer result. It resets all counts."""
        on_stack = np.array(arguments[4:], np.int64).astype("<u4").tobytes()
        self._stack_pointer = STACK_TOP - (len(on_stack) + 7) // 8 * 8
        self.cpu.mem_write(RAM_START, STACK_PAINT * STACK_BYTES)
        self.cpu.mem_write(self._stack_pointer, on_stack)
        for index, argument in enumerate(arguments[:4]):
            self.cpu.reg_write(arm_const.UC_ARM_REG_R0 + index, argument)
        self.cpu.reg_write(arm_const.UC_ARM_REG_SP, self._stack_pointer)
        self.cpu.reg_write(arm_const.UC_ARM_REG_LR, RETURN_ADDRESS | 1)
        self.counts[:] = 0
        self.cpu.emu_start(self.symbols[name] | 1, RETURN_ADDRESS)
        return self.cpu.reg_read(arm_const.UC_ARM_REG_R0)

    def count_instructions(self):
        """Return the instructions of the last call. One that an IT block skips counts too."""
        return int(self.counts.sum())

    def count_by_function(self):
        """Return the instructions of the last call by function, without its callees, the most first."""
        totals = {}
        ends = [address for address, _ in self._functions[1:]] + [FLASH_BYTES]
        for (start, name), end in zip(self._functions, ends, strict=True):
            if count := int(self.counts[start // 2 : end // 2].sum()):
                totals[name] = totals.get(name, 0) + count
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def measure_stack_bytes(self):
        """Return how deep the last call wrote to the stack."""
        return len(self.cpu.mem_read(RAM_START, self._stack_pointer - RAM_START).lstrip(STACK_PAINT))


class EmulatedModel(Emulator):
    """An initialized project of `export --format c --target portable --prefix model`, built by its Makefile.

    Flash holds `model_init` and `entry_points`, with all that they need.
    """

    def __init__(self, directory, entry_points=("model_predict",)):
        directory = Path(directory)
        tools = "CC=arm-none-eabi-gcc", "AR=arm-none-eabi-ar", f"CFLAGS={CORTEX_M4}", "BUILD=build/m4"
        run_command("make", "-C", directory, "libmodel.a", *tools)
        library, elf_path = directory / "libmodel.a", directory / "build/m4/model.elf"
        super().__init__(link_firmware(elf_path, [library], ["model_init", *entry_points]))
        self._header = (directory / "include/model.h").read_text(encoding="utf-8")
        self.arena_bytes = self.get_constant("ARENA_BYTES")
        self.arena = self.allocate(STACK_PAINT * self.arena_bytes)
        self.call_model("model_init")

    def get_constant(self, name):
        return literal_eval(re.search(rf"#define MODEL_{name} \(?([-+.\de]+)", self._header)[1])

    def get_quantization(self, side):
        """`side` is INPUT or OUTPUT."""
        return Quantization(self.get_constant(f"{side}_SCALE"), self.get_constant(f"{side}_ZERO_POINT"))

    def call_model(self, name, *arguments):
        """Call `name` with the arena and `arguments`, and raise an error unless it returns MODEL_OK."""
        if status := self.call_function(name, self.arena, *arguments):
            raise RuntimeError(f"{name} returned status {status}")

    def _call_predictor(self, name, sample, dtype):
        output = np.zeros(self.get_constant("OUTPUT_SIZE"), dtype)
        address = self.allocate(output)
        self.call_model(name, self.allocate(np.asarray(sample, dtype)), address)
        return self.read_array(address, dtype, output.size)

    def predict(self, sample):
        return self._call_predictor("model_predict", sample, "<f4")

    def predict_codes(self, codes):
        return self._call_predictor("model_predict_int8", codes, np.int8)
