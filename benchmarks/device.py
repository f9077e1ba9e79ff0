"""The core's tests and benchmarks on whatever device JAX finds: python -m benchmarks.device

It needs pytest and hypothesis, and none of the file-format or plotting libraries.
"""

import subprocess
import sys

from benchmarks import hmm, hsmm
from benchmarks.timing import Table, describe_machine

TESTS = ["tests/test_inference.py", "tests/test_hazards.py", "-k", "not float64 and not units and not layout"]

if __name__ == "__main__":
    # First, and apart: two processes cannot both reserve most of a GPU's memory.
    failed = subprocess.run([sys.executable, "-m", "pytest", "-q", "-o", "addopts=", *TESTS]).returncode
    print(describe_machine())
    hmm.main(apart=(1,))
    table = Table("HSMM, (B, T, K, D)")
    for shape in hsmm.SHAPES:
        hsmm.compare(table, shape, apart=1, with_r=False)
    table.summarise()
    sys.exit(failed)
