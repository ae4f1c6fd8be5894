"""The exported directory as a library of other build systems."""

import json
import re

import pytest

from tests.compiler.int8.support import write_model
from tests.interchange.c.support import dense, export, run, with_samples
from tests.interchange.c.test_other_processors import INT8_LAYERS

#: An Arduino platform for this machine, with the flags that the cores of boards pass.
ARDUINO_PLATFORM = """
name=Host
flags=-c -Os -Wall -Wextra -Werror -ffunction-sections -DARDUINO={runtime.ide.version} {includes} "{source_file}"
recipe.c.o.pattern=cc -std=gnu11 {flags} -o "{object_file}"
recipe.cpp.o.pattern=c++ -std=gnu++11 {flags} -o "{object_file}"
recipe.preproc.macros=c++ -w -x c++ -E -CC -DARDUINO={runtime.ide.version} {includes} "{source_file}" -o "{preprocessed_file_path}"
recipe.ar.pattern=ar rcs "{archive_file_path}" "{object_file}"
recipe.c.combine.pattern=c++ -o "{build.path}/sketch.elf" {object_files} "{archive_file_path}" -lm
"""  # noqa: E501
SKETCH = """
#include <net.h>
#include <stdlib.h>
static net_arena arena;
void setup() { exit(net_self_test(&arena)); }
"""


def list_files(directory, pattern="**/*"):
    return {path.relative_to(directory).as_posix() for path in directory.glob(pattern) if path.is_file()}


def test_every_manifest_names_the_library_sources_and_not_the_program(tmp_path):
    directory = export(with_samples(tmp_path, dense()), prefix="net").directory
    sources = list_files(directory, "library/*.c") | list_files(directory, "kernels/**/*.c")
    assert list_files(directory / "src") == {"net.h", *sources}
    assert set(re.findall(r"\.\./(\S+\.c)", (directory / "zephyr/CMakeLists.txt").read_text())) == sources
    component = (directory / "CMakeLists.txt").read_text().partition("idf_component_register")[0]
    assert set(re.findall(r"\S+\.c\b", component)) == sources
    manifest = json.loads((directory / "library.json").read_text())
    assert (manifest["name"], manifest["headers"]) == ("net", "net.h")
    assert manifest["build"]["srcFilter"] == ["-<*>", "+<library/>", "+<kernels/>"]
    assert "includes=net.h" in (directory / "library.properties").read_text()


def test_a_new_export_removes_the_packaging_of_the_one_before(tmp_path):
    ini = with_samples(tmp_path, dense())
    directory = export(ini, prefix="old").directory
    (directory / "src/own.c").touch()
    for options, target in [((), "portable"), (("--threads", 1), "aarch64")]:
        fresh = export(ini, *options, target=target, directory=target).directory
        export(ini, *options, "--force", target=target)
        assert list_files(directory) == {"src/own.c", *list_files(fresh)}
    (directory / "library.json").write_text("{}")
    export(ini, "--force", target="aarch64")
    assert (directory / "library.json").read_text() == "{}"


@pytest.mark.firmware
def test_arduino_builds_a_sketch_with_it(tmp_path):
    ini, weights = write_model(tmp_path, INT8_LAYERS)
    export(ini, "--weights", weights, "--inference-only", directory="libraries/net", prefix="net")
    files = {
        "hardware/test/host/platform.txt": ARDUINO_PLATFORM,
        "hardware/test/host/boards.txt": "host.name=Host\nhost.build.core=host\nhost.build.board=HOST\n",
        "hardware/test/host/cores/host/Arduino.h": "void setup();\n",
        "hardware/test/host/cores/host/main.cpp": '#include "Arduino.h"\nint main() { setup(); return 99; }\n',
        "sketch/sketch.ino": SKETCH,
        "build/empty": "",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    hardware = "-hardware", "/usr/share/arduino-builder", "-hardware", tmp_path / "hardware"
    directories = (
        "-tools",
        "/usr/bin",
        "-libraries",
        tmp_path / "libraries",
        "-build-path",
        tmp_path / "build",
    )
    run("arduino-builder", *hardware, *directories, "-fqbn", "test:host:host", tmp_path / "sketch/sketch.ino")
    run(tmp_path / "build/sketch.elf")
