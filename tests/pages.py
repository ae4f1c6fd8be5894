"""Running the commands on a page of the manual."""

import re
import shlex
import shutil
import subprocess
import sys

from tests.support import COMMAND, ENVIRONMENT, ROOT


def run_page(name, directory):
    """In a copy of the examples. Returns what each command printed; none may warn."""
    shutil.copytree(ROOT / "configs", directory / "configs")
    (directory / "datasets").symlink_to(ROOT / "datasets")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL)
    names = (
        f'nntrainer() {{ {shlex.join(COMMAND)} "$@"; }}; python() {{ {shlex.quote(sys.executable)} "$@"; }}'
    )
    printed = []
    for line in "".join(blocks).splitlines():
        command = ["bash", "-o", "pipefail", "-c", f"{names}; {line}"]
        done = subprocess.run(
            command, cwd=directory, env=ENVIRONMENT, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0 and "warning" not in done.stderr, f"{line}\n{done.stderr}"
        printed.append(done.stdout)
    return printed
