"""Stands in for `cc`, and builds the same sources only once in a run of the tests.

Many tests start in an empty home, where each would otherwise spend most of its time building the kernels.
Warnings always count as errors, so that the test for them needs no builds of its own.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

cache, *arguments, _, output = sys.argv[1:]
sources = sorted(Path(arguments[-1]).parent.glob("*.[ch]"))
flags = [each for each in arguments if not each.endswith(".c") and each != "-Werror"]
recipe = repr(flags).encode() + b"".join(source.read_bytes() for source in sources)
built = Path(cache, hashlib.sha256(recipe).hexdigest())
if not built.exists():
    subprocess.run(["cc", "-Werror", *arguments, "-o", output], check=True)
    Path(shutil.copy(output, f"{built}.{os.getpid()}")).replace(built)
shutil.copy(built, output)
