"""Run benchmarks by name, or all of them: python -m benchmarks [NAME ...]"""

import importlib
import platform
import sys

import jax

NAMES = ["hsmm", "online"]

print(f"Python {platform.python_version()}, jax {jax.__version__}, {jax.devices()[0].device_kind}")
for name in sys.argv[1:] or NAMES:
    if name not in NAMES:
        sys.exit(f"there is no benchmark {name!r}; choose from {', '.join(NAMES)}")
    importlib.import_module(f"benchmarks.{name}").main()
