"""The text of the program that a launch needs, for either driver.

A launch of "file.name" runs the block `ROUTINE(name) { ... }` of kernels/file.cl, in `groups` groups of `THREADS`
threads. The block sees each argument under its name:

- One in capitals is a macro, so each of its values makes a program of its own.
- A tensor is a pointer to its elements, and None a null pointer to floats. A float64 is held as the bits of a ulong.
- A number is an int or a float. Like a tensor, it is set at run time, so that one program serves all sizes.

Every routine also has `stopped`. One that writes its `stop_code` there ends the step, with no word from the host:
a routine that changes a weight or a statistic looks there first. No routine returns ahead of a barrier, even with its
whole group, because PoCL compiles that wrongly.
"""

import re
from functools import cache
from importlib.resources import files

from nntrainer_cli.ops.kernel import Step

#: The C type of each type of element, by its NumPy name.
ELEMENTS = {"float32": "float", "float64": "ulong", "float16": "half", "int32": "int", "uint8": "uchar"}
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_ROUTINE = re.compile(r"^ROUTINE\((\w+)\) \{$(.*?)^\}$", re.MULTILINE | re.DOTALL)
_STEP = ", ".join(f"STEP_{position.name} = {position.value}" for position in Step)


@cache
def _with_includes(prelude: str, file: str) -> str:
    """In one piece, because a driver's cache would not notice a change to an included file."""
    seen: set[str] = set()

    def text(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        source = (files(__package__) / "kernels" / name).read_text(encoding="utf-8")
        return _INCLUDE.sub(lambda match: text(match[1]), source)

    return text(prelude) + text("basics.h") + text(file)


def entry_name(routine: str) -> str:
    return "run_" + routine.replace(".", "_")


@cache
def program_text(
    prelude: str, routine: str, macros: tuple[tuple[str, object], ...], types: tuple[tuple[str, str], ...]
) -> str:
    """`types` has, for each other argument, its C type: that of a scalar, or of a pointer to a tensor's elements.

    The kernel takes a buffer and an offset in bytes for each tensor, then `stopped` and `stop_code`.
    """
    file, name = routine.split(".")
    parameters, opening = [], []
    for argument, kind in types:
        if kind.endswith("*"):
            parameters += [f"__global char *{argument}_buffer", f"ulong {argument}_offset"]
            place = f"{argument}_buffer ? {argument}_buffer + {argument}_offset : 0"
            opening.append(f"__global {kind}const {argument} = (__global {kind})({place});")
        else:
            parameters.append(f"const {kind} {argument}")
    head = (
        f"KERNEL {entry_name(routine)}"
        f"({', '.join([*parameters, '__global int *stopped', 'int stop_code'])}) {{ "
        f"KERNEL_PROLOGUE; {' '.join(opening)}"
    )
    defines = [
        f"#define {macro} {int(value) if isinstance(value, bool) else value}" for macro, value in macros
    ]
    body = _ROUTINE.sub(
        lambda match: f"{head}{match[2]}}}" if match[1] == name else "", _with_includes(prelude, f"{file}.cl")
    )
    return "\n".join([*defines, f"enum {{ {_STEP} }};", body])
