"""The plain C path on RISC-V and WebAssembly, compared with this machine. `.ci/firmware` installs the tools."""

from typing import NamedTuple

import numpy as np
import pytest

from tests.compiler.int8.support import start_run, write_model
from tests.interchange.c.support import every_layer, export, run

pytestmark = [
    pytest.mark.firmware,
    pytest.mark.filterwarnings("ignore::nntrainer_cli.errors.NNTrainerWarning"),
]

INT8_LAYERS = """
image input input_shape=3:12:10 q=A
stem conv2d filters=10 kernel_size=3 stride=2 padding=same activation=relu q=C
depthwise conv2d filters=10 groups=10 kernel_size=3 padding=same activation=hard_swish pre=B q=A
pointwise conv2d filters=10 kernel_size=1 q=B
sum addition from=stem,pointwise q=A
mean pooling2d pooling=global_average q=0.01,3
gate conv2d filters=10 kernel_size=1 activation=sigmoid pre=A q=P
scaled multiply from=sum,gate q=A
larger upsample2d upsample=bilinear kernel_size=2
transposed conv2dtranspose from=scaled filters=3 kernel_size=2 stride=2 q=B
joined concat from=larger,transposed axis=1 q=B
maximum pooling2d pooling=max pool_size=2 stride=2
average pooling2d pooling=average pool_size=2 padding=same flatten=true
scores fully_connected unit=7 activation=softmax pre=0.01,0 q=P
"""
#: Runs the self-test, and then predicts each sample on standard input.
MAIN = """
#include <unistd.h>
#include "model.h"

#ifdef __riscv /* the C library is for bare metal, and the emulator has Linux's system calls */
static long call_linux(long number, long first, const void *second, long third) {
    register long a7 __asm__("a7") = number, a0 __asm__("a0") = first;
    register long a1 __asm__("a1") = (long)second, a2 __asm__("a2") = third;
    __asm__ volatile("ecall" : "+r"(a0) : "r"(a7), "r"(a1), "r"(a2) : "memory");
    return a0;
}
#define read(...) call_linux(63, __VA_ARGS__)
#define write(...) call_linux(64, __VA_ARGS__)
int main(void);
void _start(void) { call_linux(93, main(), 0, 0); }
#endif

int main(void) {
    static model_arena arena;
    static float input[MODEL_INPUT_SIZE], output[MODEL_OUTPUT_SIZE];
    model_status status = model_self_test(&arena);
    while (!status && read(0, input, sizeof input) == sizeof input) {
        status = model_predict(&arena, input, output);
        write(1, output, sizeof output);
    }
    return status;
}
"""
RUN_WASI = """
const wasi = new (require("node:wasi").WASI)({ version: "preview1" });
const compiled = new WebAssembly.Module(require("node:fs").readFileSync(process.argv[1]));
process.exitCode = wasi.start(new WebAssembly.Instance(compiled, wasi.getImportObject()));
"""


class Processor(NamedTuple):
    compiler: str
    flags: str
    linker_flags: str
    emulator: tuple


PROCESSORS = {
    "rv32imc": Processor(
        "riscv64-unknown-elf-gcc",
        "-march=rv32imc -mabi=ilp32 --specs=picolibc.specs",
        # GCC has no libraries for rv32imc. `_start` sets no global pointer, so nothing is relaxed.
        "-march=rv32im -nostartfiles -Wl,--no-relax,--defsym=__flash_size=4M,--defsym=__ram_size=4M",
        ("qemu-riscv32", "-cpu", "rv32,a=false,f=false,d=false"),
    ),
    "wasm32": Processor("clang", "--target=wasm32-wasi", "", ("node", "--no-warnings", "-e", RUN_WASI)),
}
each_processor = pytest.mark.parametrize("name", PROCESSORS)


def predict_on(name, project, inputs_path):
    processor, directory = PROCESSORS[name], project.directory
    project.build(f"{processor.flags} -Werror", processor.compiler, "libmodel.a", f"build/{name}")
    (directory / "main.c").write_text(MAIN)
    flags = f"{processor.flags} {processor.linker_flags} -Os -Iinclude".split()
    objects = sorted(directory.glob(f"build/{name}/**/*.o"))
    run(processor.compiler, *flags, "main.c", *objects, "-lm", "-o", name, cwd=directory)
    redirected = "sh", "-c", 'exec "$@" < "$0" > outputs.dat', inputs_path
    run(*redirected, *processor.emulator, directory / name, cwd=directory)
    return np.fromfile(directory / "outputs.dat", "<f4")


@each_processor
def test_int8_gives_the_codes_of_this_machine(name, tmp_path):
    ini, weights = write_model(tmp_path, INT8_LAYERS, batch_size=50)
    program = start_run(ini, weights).program("infer", 50)
    inputs = np.random.default_rng(0).normal(0, 2, program.inputs[0].shape).astype("<f4")
    inputs.tofile(tmp_path / "inputs.dat")
    program.inputs[0][...] = inputs
    program.run()
    (expected,) = program.results.values()
    assert len(np.unique(expected)) > 20
    project = export(ini, "--weights", weights, "--inference-only")
    np.testing.assert_array_equal(predict_on(name, project, tmp_path / "inputs.dat"), expected.ravel())


@pytest.fixture(scope="module")
def float_project(tmp_path_factory):
    return export(every_layer(tmp_path_factory.mktemp("every")))


@each_processor
def test_every_float32_layer_predicts_and_trains_as_on_this_machine(name, float_project):
    """The self-test compares an update with that of the exporting machine."""
    inputs_path = float_project.directory.parent / "inputs.dat"
    expected = float_project.build().infer(np.fromfile(inputs_path, "<f4").reshape(5, -1))
    np.testing.assert_allclose(predict_on(name, float_project, inputs_path), expected.ravel(), 1e-4, 1e-4)
