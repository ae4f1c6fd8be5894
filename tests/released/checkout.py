"""Running the package of a given checkout in a subprocess."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Checkout:
    #: The absolute path of the repository root. Its kernels must be built in place.
    path: Path

    def verify_import(self):
        """Exit unless a subprocess imports the package from `path`, rather than an installed one."""
        code = "import nntrainer_cli; print(nntrainer_cli.__file__)"
        package_file = self.run_python(self.path.parent, "-c", code).stdout.strip()
        if Path(package_file) != self.path / "nntrainer_cli/__init__.py":
            sys.exit(f"{self.path} is not a checkout of nntrainer: Python imported {package_file}")

    def run_python(self, working_directory, *arguments, check=True, launcher=()):
        """`launcher` is a command, such as GNU time, that runs the interpreter."""
        process = subprocess.run(
            [*launcher, sys.executable, "-P", *map(str, arguments)],
            cwd=working_directory,
            env=os.environ | {"PYTHONPATH": str(self.path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
        )
        if check and process.returncode:
            sys.exit(f"{arguments} in {working_directory}: status {process.returncode}\n{process.stderr}")
        return process

    def run_command(self, working_directory, *arguments):
        """Return the standard output of `nntrainer ARGUMENTS`, or exit if it fails."""
        return self.run_python(working_directory, "-m", "nntrainer_cli", *arguments).stdout
