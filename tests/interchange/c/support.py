"""Exporting, building and running C projects."""

import hashlib
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from nntrainer_cli.graph.layer import LAYERS
from nntrainer_cli.interchange.c.kernels import SOURCES, needed_files
from tests.layers.cases import CASES, DECODER_CASES, LOSS_CASES, RANGES, Case, section
from tests.support import ROOT, compiled, nntrainer, write_ini

#: Most projects share most of their sources, so an object is kept under the hash of all that it was made from.
OBJECTS = ROOT / "build/exported-objects"
QUICK = "-O0 -Werror"


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@dataclass
class Project:
    directory: Path
    metadata: dict
    emulator: tuple = ()

    def constant(self, name):
        header = (self.directory / f"include/{self.metadata['prefix']}.h").read_text()
        return float(re.search(rf"#define \w+?_{name} ([-+.\de]+)", header)[1])

    def build(self, flags=QUICK, compiler="cc", goal="model", objects="build"):
        kept, of_kernels = {}, [*sorted(SOURCES.rglob("*.h")), self.directory / "kernels/exported_build.h"]
        of_others = [*of_kernels, *sorted(self.directory.glob("[ilp]*/*.h"))]
        for source in self.directory.glob("*/**/*.c"):
            name = source.relative_to(self.directory)
            headers = of_kernels if name.parts[0] == "kernels" else of_others
            made_from = b"".join(path.read_bytes() for path in (source, *headers))
            key = hashlib.sha256(made_from + f"{compiler} {flags} {name}".encode()).hexdigest()
            kept[self.directory / objects / name.with_suffix(".o")] = OBJECTS / key
        OBJECTS.mkdir(parents=True, exist_ok=True)
        for target, copy in kept.items():
            if copy.exists() and not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(copy, target)
        settings = f"CC={compiler}", f"CFLAGS={flags}", f"BUILD={objects}"
        assert not run("make", "-C", self.directory, goal, *settings).stderr
        for target, copy in kept.items():
            if target.exists() and not copy.exists():
                os.replace(shutil.copyfile(target, f"{copy}.{os.getpid()}"), copy)
        return self

    def add_every_kernel(self):
        """Also those that this model does not use."""
        is_portable = self.metadata["target"] == "portable"
        files = needed_files(map(str, SOURCES.glob("*.c")), self.metadata["threads"] > 1, is_portable)
        added = [name for name in files if not (self.directory / "kernels" / name).exists()]
        for name in added:
            shutil.copyfile(files[name], self.directory / "kernels" / name)
        sources = " ".join(f"kernels/{name}" for name in added if name.endswith(".c"))
        makefile = self.directory / "Makefile"
        makefile.write_text(makefile.read_text().replace("LIBRARY =", f"LIBRARY = {sources}"))
        return self

    def model(self, *arguments, status=0):
        return run(*self.emulator, self.directory / "model", *arguments, status=status)

    def infer(self, inputs, *options):
        given, made = self.directory / "inputs.dat", self.directory / "outputs.dat"
        np.asarray(inputs, "<f4").tofile(given)
        self.model("infer", given, "-o", made, *options)
        return np.fromfile(made, "<f4").reshape(len(inputs), -1)


def export(ini, *options, target="portable", directory="c", prefix="model"):
    directory = Path(ini).parent / directory
    given = "-o", directory, "--format", "c", "--target", target, "--prefix", prefix, "--json"
    return Project(directory, nntrainer("export", ini, *given, *options).json)


def trained_both_ways(project, ini, *options, epochs=2):
    """The weights of `model train` and of `nntrainer train`, on the data.dat beside the model file."""
    ours, theirs = (ini.parent / f"{name}.safetensors" for name in ("by_c", "by_python"))
    project.model("train", ini.parent / "data.dat", "-o", ours, "--epochs", epochs)
    threads = project.metadata["threads"]
    nntrainer(
        "train", ini, "--no-shuffle", "--epochs", epochs, "--save", theirs, "--threads", threads, *options
    )
    return load_file(ours), load_file(theirs)


def assert_close(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], tolerance, tolerance, err_msg=name)


def assert_identical(found, expected):
    assert {name: array.tobytes() for name, array in found.items()} == {
        name: array.tobytes() for name, array in expected.items()
    }


def with_samples(directory, text, samples=11, name="model.ini"):
    """The model file, with a [train_set] of random inputs and one-hot labels in data.dat."""
    ini = write_ini(directory, text + section("train_set", "type=file path=data.dat"), name)
    signature, random = compiled(ini).signature, np.random.default_rng(0)
    inputs = [random.uniform(-1, 1, (samples, dims.size)) for dims in signature.inputs.values()]
    labels = [
        np.eye(dims.size)[random.integers(dims.size, size=samples)] for dims in signature.labels.values()
    ]
    np.hstack(inputs + labels).astype("<f4").tofile(Path(directory) / "data.dat")
    return ini


def dense(model="", optimizer="type=adam learning_rate=0.01", hidden=""):
    return (
        section("model", f"loss=cross batch_size=4 {model}")
        + section("optimizer", optimizer)
        + section("hidden", f"type=fully_connected input_shape=1:1:5 unit=6 activation=tanh {hidden}")
        + section("out", "type=fully_connected unit=3 activation=softmax")
    )


EVERY_CASE = [
    *CASES,
    *DECODER_CASES,
    *LOSS_CASES,
    Case("centroid_knn", "num_class=3"),
    Case("constant_derivative"),
    Case("log_mel", "n_fft=64 win_length=51 hop_length=24 n_mels=7 f_min=90", "2:1:200"),
    Case("input", "normalization=true"),
    Case("cast", "tensor_dtype=FP16"),
    Case("conv2d", "filters=16 kernel_size=3 padding=same", "16:6:6"),
    Case("fully_connected", "unit=3 weight_dtype=FP16"),
]
#: No gradient passes through these.
_FRONTS = ("input", "log_mel", "centroid_knn", "preprocess_flip", "preprocess_translate", "preprocess_l2norm")


#: These need a data section of their own: to fit a weight or a threshold, or to decode texts.
_COMBINABLE_CASES = [
    case for case in EVERY_CASE if case.type not in ("linear_forecast", "reconstruction_error", "cross_token")
]


def every_layer(directory, cases=_COMBINABLE_CASES, samples=5):
    """One model, in which each case lies between a weight that trains and a loss. Its samples are in data.dat."""
    random, text, inputs, values = np.random.default_rng(0), "", [], []
    for index, case in enumerate(cases):
        sources = []
        for name, (shape, suffix) in case.input_buffers.items() if case.inputs else ():
            size, name = (samples, np.prod(list(map(int, shape.split(":"))))), f"c{index}{name}"
            is_index = suffix.startswith("<")
            values.append(
                random.integers(int(suffix[1:]), size=size)
                if is_index
                else random.uniform(*RANGES[suffix], size)
            )
            text += section(name, f"type=input input_shape={shape}")
            inputs.append(name)
            if not is_index and case.type not in _FRONTS:
                text += section(
                    f"{name}/gain", f"type=weight dim={shape} weight_name=w weight_initializer=ones"
                )
                text += section(
                    name := f"{name}/scaled", f"type=multiply input_layers={name[:-7]},{name[:-7]}/gain"
                )
            sources.append(name)
        layers = f"input_layers={','.join(sources)}" if sources else ""
        text += section(f"c{index}", f"type={case.type} {case.keys} {layers}")
        for output in range(0 if LAYERS.classes[case.type].takes_label else case.outputs):
            text += section(f"c{index}/loss{output}", f"type=mse input_layers=c{index}({output})")
    head = section("model", f"batch_size=3 input_layers={','.join(inputs)}")
    head += section("optimizer", "type=sgd learning_rate=0.01") + section(
        "train_set", "type=file path=data.dat"
    )
    ini = write_ini(directory, head + text)
    labels = [random.random((samples, dims.size)) for dims in compiled(ini).signature.labels.values()]
    np.hstack(values + labels).astype("<f4").tofile(directory / "data.dat")
    np.hstack(values).astype("<f4").tofile(directory / "inputs.dat")
    return ini
