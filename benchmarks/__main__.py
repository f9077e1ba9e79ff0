"""Run benchmarks by name, or all of them: python -m benchmarks [NAME ...]"""

import importlib
import sys

from benchmarks.timing import describe_machine

NAMES = ["first_answer", "starts", "stays", "hmm", "hsmm", "online", "features", "breadth", "scale", "polya", "ion"]

NAMES += ["fitting", "coverage", "covariates", "glm", "mechanism"]

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"there is no benchmark {unknown.pop()!r}; choose from {', '.join(NAMES)}")
    print(describe_machine())
    for name in sys.argv[1:] or NAMES:
        importlib.import_module(f"benchmarks.{name}").main()
