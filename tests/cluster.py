"""One process of a cluster on loopback: python -m tests.cluster PORT PROCESSES INDEX"""

import sys

import jax
import numpy as np

port, processes, index = map(int, sys.argv[1:])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_num_cpu_devices", 4 // processes)
if processes > 1:
    jax.distributed.initialize(f"127.0.0.1:{port}", processes, index, coordinator_bind_address=f"127.0.0.1:{port}")

import jaxhmm as jh  # noqa: E402
from jaxhmm.models.sharding import to_host  # noqa: E402
from tests.builders import assert_trees_close, two_levels  # noqa: E402

rng = np.random.default_rng(0)
y, lengths = rng.normal(size=(8, 40)) + 3 * (rng.random((8, 40)) < 0.4), rng.integers(0, 41, 8)
model = two_levels("hsmm" if processes == 1 else "hmm", (1.0, 2.0))
sharding = jax.NamedSharding(jax.make_mesh((4,), ("batch",)), jax.P("batch"))
own = (np.split(x, processes)[index] for x in (y, lengths))
spread = [jax.make_array_from_process_local_data(sharding, x) for x in own]

found = model.log_prob(*spread)
assert found.sharding.is_equivalent_to(sharding, 1)

fitters = (jh.fit_em, jh.fit_gradient)[:processes]
together = to_host(found), [fitter(model, *spread, max_iterations=4).model for fitter in fitters]
if index == 0:
    alone = model.log_prob(y, lengths), [fitter(model, y, lengths, max_iterations=4).model for fitter in fitters]
    assert_trees_close(together, alone, rtol=1e-8)
print("finished")
