"""A pytest plug-in that sends every C call to server.c, built for another processor or with sanitizers.

    python -m pytest -p tests.engines.native.remote --kernel-server="qemu-aarch64
    build/kernels/neon/server" tests/engines/native

The server first gives the width of its panels and vectors, and lists its kernels. A request is a line with the kernel,
the threads, the number of arguments and the bytes of scratch (-1 to measure them), then a line for each argument,
followed by its bytes. The reply is a line with the scratch needed, whether the step stopped and any error, then the
same arrays.
"""

import shlex
import subprocess

import numpy as np
import pytest

from nntrainer_cli.engines import native
from tests.engines.native import harness

ABSENT, INTEGER, FRACTION, MEMORY, PLANNED = range(5)
ELEMENTS = ["f4", "f8", "f2", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]


class RemoteLibrary:
    def __init__(self, command):
        self.process = subprocess.Popen(shlex.split(command), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.sizes = self.process.stdout.readline().split()
        self.untested = set(self.process.stdout.readline().decode().split())
        assert self.untested, "the kernel server did not start"

    def panel_columns(self):
        return int(self.sizes[0])

    def get_lane_count(self):
        return int(self.sizes[1])

    def copy_finite(self, destination, source):
        return False

    def measure(self, kernel, threads, arguments):
        return self.exchange(kernel, threads, arguments, -1)[0]

    def bind(self, kernel, threads, arguments, scratch):
        return kernel, threads, arguments, scratch.nbytes

    def run(self, *calls):
        for done, call in enumerate(calls):
            self.untested.discard(call[0])
            if self.exchange(*call)[1]:
                return done
        return len(calls)

    def exchange(self, kernel, threads, arguments, scratch_bytes):
        send, receive = self.process.stdin, self.process.stdout
        send.write(f"{kernel} {threads} {len(arguments)} {scratch_bytes}\n".encode())
        sent, positions = [], {}
        for position, (name, value) in enumerate(arguments.items()):
            kind, integer, real, element, count, payload, same_as = ABSENT, 0, 0, 0, 0, b"", -1
            if isinstance(value, int):
                kind, integer = INTEGER, int(value)
            elif isinstance(value, float):
                kind, real = FRACTION, float(value)
            elif isinstance(value, np.ndarray):
                kind, element, count = (
                    MEMORY,
                    ELEMENTS.index(value.dtype.str[1:].replace("b", "u")),
                    value.size,
                )
                same_as = positions.get(value.ctypes.data, -1)
                if same_as < 0:
                    positions[value.ctypes.data], payload = position, value.tobytes()
                    sent.append(value)
            elif value is not None:
                kind = PLANNED
            line = f"{name} {kind} {integer} {real} {element} {count} {len(payload)} {same_as}\n"
            send.write(line.encode() + payload)
        send.flush()
        reply = receive.readline().decode()
        if not reply:
            pytest.exit(f"the kernel server died in {kernel}", returncode=1)
        needed, stopped, error = reply.rstrip("\n").split(",", 2)
        for array in sent:
            receive.readinto(array.reshape(-1).view(np.uint8))
        if error:
            raise ValueError(f"{kernel}: {error}")
        return int(needed), stopped == "1"


LIBRARY = pytest.StashKey[RemoteLibrary]()


def pytest_addoption(parser):
    parser.addoption("--kernel-server", required=True, help="the command that starts server.c")
    parser.addoption("--emulated", action="store_true", help="check a large call on three threads only")


def pytest_configure(config):
    library = config.stash[LIBRARY] = RemoteLibrary(config.getoption("kernel_server"))
    native.instruction_sets = lambda: ("remote",)
    native.library.load = lambda instruction_set: library
    if config.getoption("emulated"):
        harness.LARGE_CALL = 10_000


def pytest_sessionfinish(session):
    library = session.config.stash[LIBRARY]
    library.process.communicate()
    if library.untested:
        print("\nC kernels that no test ran:", *sorted(library.untested))
    if library.untested or library.process.returncode:
        session.exitstatus = 1
