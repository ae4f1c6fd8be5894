"""What needs other compilers, emulators or full optimisation. `.ci/firmware` installs those and runs it."""

import os
import re
import shutil
import sys

import numpy as np
import pytest
import soundfile
import soxr

from benchmarks.cortex_m4 import EmulatedModel
from benchmarks.device_learning import adapt_on_device
from nntrainer_cli.interchange.c.footprint import predict_footprint
from tests.interchange.c.support import (
    Project,
    assert_close,
    assert_identical,
    dense,
    every_layer,
    export,
    run,
    trained_both_ways,
    with_samples,
)
from tests.layers.cases import section
from tests.pages import run_page
from tests.support import ROOT, compiled, nntrainer, write_ini

pytestmark = [
    pytest.mark.firmware,
    pytest.mark.filterwarnings("ignore::nntrainer_cli.errors.NNTrainerWarning"),
]

EXAMPLE = ROOT / "examples/firmware"
CORTEX_M4 = "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16"
SANITIZERS = "-O0 -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
LSTM = """
[readings]
type = input
input_shape = 1:32:3
[memory]
type = lstm
unit = 8
[condition]
type = fully_connected
unit = 4
activation = softmax
"""
MIXED = (
    section("model", "loss=cross batch_size=16")
    + section("optimizer", "type=adam")
    + section("memory", "type=lstm input_shape=1:12:10 unit=40")
    + section("drop", "type=dropout dropout_rate=0.2")
    + section("out", "type=fully_connected unit=5 activation=softmax")
)
#: Its first three layers are one call, and `nntrainer infer` stores two of its weights in panels.
MOBILE = (
    section("model", "loss=cross batch_size=16 freeze=expand,depthwise,project")
    + section("optimizer", "type=adam")
    + section("expand", "type=conv2d input_shape=10:4:3 filters=128 kernel_size=1,1 activation=relu6")
    + section("depthwise", "type=conv2d filters=128 groups=128 kernel_size=3,3 padding=same activation=relu6")
    + section("project", "type=conv2d filters=12 kernel_size=1,1 flatten=true")
    + section("hidden", "type=fully_connected unit=128 activation=relu")
    + section("out", "type=fully_connected unit=5 activation=softmax")
)
#: Layers, and the multiply-adds of one prediction.
MULTIPLY_ADDS = {
    "dense": (
        section("hidden", "type=fully_connected input_shape=1:1:200 unit=100 activation=relu")
        + section("out", "type=fully_connected unit=30"),
        200 * 100 + 100 * 30,
    ),
    "convolutions": (
        section("first", "type=conv2d input_shape=3:20:20 filters=24 kernel_size=3,3 activation=relu")
        + section("depthwise", "type=conv2d filters=24 groups=24 kernel_size=3,3 activation=relu")
        + section("pointwise", "type=conv2d filters=40 kernel_size=1,1 activation=relu"),
        18 * 18 * 27 * 24 + 16 * 16 * 24 * (9 + 40),
    ),
}


def on_the_board(project, *settings):
    """What the emulated Cortex-M4 prints. The link fails if the firmware is past the limits of board.ld."""
    project.build(CORTEX_M4, "arm-none-eabi-gcc", "libmodel.a", "build/m4")
    printed = run(
        "make", "-s", "-C", EXAMPLE, "run", f"EXPORT={project.directory}", "CFLAGS=-Werror", *settings
    ).stdout
    print(project.metadata, printed)
    assert int(re.search(r"stack used: (\d+)", printed)[1]) <= project.metadata["stack_bytes"]
    return printed


def test_the_manual(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "examples/firmware")
    _, needs, tested, _, on_board, _, scores = run_page("guides/c-export.md", tmp_path)
    print(needs, on_board, scores)
    assert "passed" in tested and "accuracy" in scores
    assert min(map(int, re.findall(r"of the last 200: (\d+)", on_board))) > 160
    # The objects are all there, so this only keeps them for the next tests.
    Project(tmp_path / "runs/pumps", {}).build("").build(
        CORTEX_M4, "arm-none-eabi-gcc", "libmodel.a", "build/m4"
    )


@pytest.mark.parametrize(
    ("layers", "rates"),
    [
        (None, "type=constant learning_rate=0.01"),
        (LSTM, "type=linear max_learning_rate=0.02 min_learning_rate=0.001 decay_steps=430"),
    ],
    ids=["pumps", "lstm"],
)
def test_a_cortex_m4_learns_from_nothing_in_one_pass(layers, rates, tmp_path):
    text = (ROOT / "configs/pumps.ini").read_text().replace("../datasets", str(ROOT / "datasets"))
    text = text.replace("../runs/", "").replace(
        "learning_rate = 0.003", section("LearningRateScheduler", rates)
    )
    ini = write_ini(tmp_path, text.partition("[readings]")[0] + layers if layers else text)
    project = export(ini, "--batch-size", 4)
    logs = sorted((ROOT / "datasets/pumps/logs").glob("*.csv"))
    run(sys.executable, EXAMPLE / "readings.py", *logs, project.directory / "readings.dat")
    assert "going on" not in on_the_board(project)
    os.truncate(project.directory / "readings.dat", 4000)
    printed = on_the_board(project)
    assert "going on" in printed and re.search(r"FLASH:.* 96 KB.*\n.*RAM:.* 64 KB", printed)
    flash_bytes = sum(
        map(int, run("arm-none-eabi-size", project.directory / "firmware.elf").stdout.split()[6:8])
    )
    bound_bytes = predict_footprint(compiled(ini, {"model.batch_size": "4"}), "portable", False)[1]
    assert flash_bytes <= bound_bytes <= 2 * flash_bytes

    learned = tmp_path / "learned.safetensors"
    project.build("").model("convert", project.directory / "learned.state", "-o", learned)
    scores = nntrainer("eval", ini, "--weights", learned, "--json").json
    print(scores["loss"], scores["accuracy"])
    assert scores["loss"] < np.log(4) / 2  # half that of a guess, on pumps that it has not seen

    sections = (
        run("arm-none-eabi-size", "-t", project.directory / "libmodel.a").stdout.splitlines()[-1].split()
    )
    metadata = project.metadata
    assert (
        metadata["arena_bytes"] + metadata["stack_bytes"] + int(sections[1]) + int(sections[2])
        <= metadata["ram_bytes"]
    )
    assert not re.search(
        r"alloc|printf|_sbrk", run("arm-none-eabi-nm", project.directory / "firmware.elf").stdout
    )


def write_new_voice(paths, directory):
    """Return copies of the clips at 1.7 times the speed, which are higher than any voice of the training set."""
    copies = []
    for path in paths:
        samples, rate = soundfile.read(path)
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        copies.append(directory / path.parent.name / f"{path.stem}.wav")
        soundfile.write(copies[-1], soxr.resample(samples, rate * 1.7, 16000), 16000, "PCM_16")
    return copies


def test_keyword_spotting_adapts_to_a_new_voice_in_64_kib(tmp_path):
    """It is the model of `init` for a second at 16 kHz, and the firmware holds a whole clip."""
    clips = ROOT / "datasets/keywords"
    nntrainer("init", clips / "train", "-o", tmp_path / "kws")
    nntrainer("train", tmp_path / "kws/model.ini", "--threads", 1)
    nntrainer("quantize", tmp_path / "kws/model.ini", "-o", tmp_path / "kws8", "--float-head")
    enrolled = write_new_voice(sorted(clips.glob("test/*/0[0-2].opus")), tmp_path / "enrolled")
    test = write_new_voice(
        sorted({*clips.glob("test/*/*")} - {*clips.glob("test/*/0[0-2].opus")}), tmp_path / "test"
    )
    classes, mismatch_count, printed = adapt_on_device(tmp_path / "kws8/model.ini", enrolled, test)
    before, after = np.mean(classes == [path.parent.name for path in test], axis=1)
    print(before, after, re.sub("heard: .*\n", "", printed))
    assert mismatch_count == 0 and after >= before + 0.1
    assert re.search(r"RAM:.* 64 KB", printed) and "clips learned: 15" in printed
    assert int(re.search(r"stack used: (\d+)", printed)[1]) <= 3 << 10


@pytest.mark.parametrize("name", MULTIPLY_ADDS)
def test_float32_takes_at_most_four_instructions_for_a_multiply_add(name, tmp_path):
    layers, count = MULTIPLY_ADDS[name]
    text = section("model", "batch_size=1 loss=mse") + section("optimizer", "type=sgd learning_rate=0.1")
    model = EmulatedModel(export(write_ini(tmp_path, text + layers)).directory)
    model.predict(np.random.default_rng(0).random(model.get_constant("INPUT_SIZE")))
    assert model.count_instructions() <= 4 * count


@pytest.fixture(scope="module")
def with_every_layer(tmp_path_factory):
    return export(every_layer(tmp_path_factory.mktemp("every")))


def test_every_layer_keeps_to_the_stack_of_a_cortex_m4(with_every_layer, tmp_path):
    main = "static model_arena arena;\nint main(void) { return model_self_test(&arena); }\n"
    (tmp_path / "main.c").write_text(f'#include "model.h"\n{main}')
    limits = "LDFLAGS=-Wl,--defsym=flash_bytes=2M,--defsym=ram_bytes=2M"
    on_the_board(with_every_layer, f"MAIN={tmp_path}/main.c", limits)


def test_every_layer_under_the_sanitizers(with_every_layer):
    project, directory = with_every_layer.build(SANITIZERS), with_every_layer.directory.parent
    project.model("test")
    project.model("train", directory / "data.dat", "-o", directory / "w.safetensors")
    project.model(
        "infer", directory / "inputs.dat", "-o", directory / "y.dat", "--weights", directory / "w.safetensors"
    )


def test_clang_has_no_warning_for_any_kernel(tmp_path):
    project = export(with_samples(tmp_path, dense()), "--threads", 2, target="aarch64").add_every_kernel()
    run(
        "clang",
        "-std=gnu11",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-fsyntax-only",
        *project.directory.glob("*/**/*.c"),
    )


@pytest.mark.parametrize("model", [MIXED, MOBILE], ids=["recurrent", "mobile"])
def test_this_machine_gives_the_same_bits_in_little_memory(model, tmp_path):
    ini = with_samples(tmp_path, model, 53)
    project = export(ini, "--threads", 2, target="host").build("-Werror")
    project.model("test")
    assert_identical(*trained_both_ways(project, ini))
    inputs = np.fromfile(tmp_path / "data.dat", "<f4").reshape(53, -1)[:, :120]
    weights = "--weights", tmp_path / "by_c.safetensors"
    found = project.infer(inputs, *weights)
    alike = "--no-labels", "--batch-size", 1, "--threads", 2
    nntrainer("infer", ini, project.directory / "inputs.dat", "-o", tmp_path / "y.npy", *weights, *alike)
    assert found.tobytes() == np.load(tmp_path / "y.npy").tobytes()
    train = project.directory / "model", "train", tmp_path / "data.dat", "-o", tmp_path / "w.state"
    peak_bytes = int(run("time", "-f", "%M", *train).stderr) << 10
    assert peak_bytes <= project.metadata["arena_bytes"] + (3 << 20)


@pytest.mark.parametrize(
    ("target", "compiler", "flags", "emulator"),
    [
        ("aarch64", "aarch64-linux-gnu-gcc", "-O1 -Werror", ("qemu-aarch64",)),
        ("arm32", "arm-linux-gnueabihf-gcc", "-O1 -Werror -marm -march=armv6+fp", ("qemu-arm",)),
        ("aarch64", "cc", SANITIZERS, ()),
    ],
    ids=["aarch64", "arm32", "sanitizers"],
)
def test_a_plan_for_arm_linux_with_threads(target, compiler, flags, emulator, tmp_path):
    ini = with_samples(tmp_path, dense().replace("unit=6", "unit=3000"))
    project = export(ini, "--threads", 3, target=target).build(flags, compiler)
    project.emulator = emulator
    project.model("test")
    assert_close(*trained_both_ways(project, ini, epochs=1), 1e-3)


def test_cmake_and_clang_build_it_into_another_project(tmp_path):
    export(with_samples(tmp_path, dense()), directory="net", prefix="net")
    main = "int main(void) { static net_arena arena; return net_self_test(&arena); }"
    (tmp_path / "main.c").write_text(f'#include "net.h"\n{main}\n')
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(host C)\nadd_executable(host main.c)\n"
        "add_subdirectory(net)\ntarget_link_libraries(host PRIVATE net::library)\n"
    )
    compiler = {"CC": "clang", "CFLAGS": "-Wall -Wextra -Werror"}
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", env=os.environ | compiler)
    run("cmake", "--build", tmp_path / "build")
    run(tmp_path / "build/host")
