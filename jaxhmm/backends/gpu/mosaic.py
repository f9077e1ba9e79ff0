"""`lax.scan` as one kernel, in Pallas Mosaic GPU. The carry stays in registers from the first position to the last.

A block has 128 threads. With W the least power of 2 that is at least K, it takes 128 / W sequences, and thread
k * 128 / W + b works on state k of sequence b. Every array is laid out as (blocks, positions, rows, 128) for that.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxhmm.backends import unrolling
from jaxhmm.backends.gpu.threads import Register, Threads
from jaxhmm.backends.job import power_of_two

THREADS = 128
REGISTERS = 200  # of a thread, beside its temporaries

Registers = list[list[Array]]  # for each of some arrays, its rows. A row has an element for each thread


class Program(NamedTuple):
    """A scan of one sequence. The inputs of its `step` are constants, then the carry, then a position's."""

    step: Any  # a jaxpr
    constants: int
    carried: int
    states: int
    reverse: bool

    @property
    def offsets(self) -> range:
        """Of each state's first thread."""
        return range(0, THREADS, THREADS // power_of_two(self.states))

    def split(self, inputs: Any) -> tuple[Any, Any, Any]:
        ends = self.constants, self.constants + self.carried
        return inputs[: ends[0]], inputs[ends[0] : ends[1]], inputs[ends[1] :]

    def rows(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[:-1] if shape[-1:] == (self.states,) else shape)

    def run(
        self, own: Array, rotations: Callable[[Array], list[Array]], *given: Sequence[Sequence[Register]]
    ) -> tuple[Registers, Registers]:
        """One step, from the constants, the carry and a position's inputs, to the next carry and the outputs."""
        threads, pairs = (
            Threads(self.states, own, rotations),
            zip(itertools.chain(*given), self.step.in_avals, strict=True),
        )
        inputs = [threads.entries(registers, like.shape) for registers, like in pairs]
        inputs = [
            threads.each(lambda x: x != 0, x) if like.dtype == bool else x
            for x, like in zip(inputs, self.step.in_avals, strict=True)
        ]
        outputs = unrolling.evaluate(self.step, *inputs, each=threads.each)
        found = [[x.astype(_stored(x.dtype)) for x in threads.registers(entries)] for entries in outputs]
        return found[: self.carried], found[self.carried :]


def scan(states: int, interpreted: bool, step: Callable[..., Any], carry: Any, xs: Any, reverse: bool = False) -> Any:
    """For one sequence. Under `vmap`, the whole batch is one kernel."""
    position = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), xs)
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(carry, position)
    closed, constants = unrolling.with_constants_as_inputs(traced)
    program = Program(closed, len(constants), len(jax.tree.leaves(carry)), states, reverse)

    @custom_vmap
    def on_batch(inputs: list[Array]) -> list[Array]:
        return _run(program, interpreted, inputs)

    @on_batch.def_vmap
    def on_batches(size: int, mapped: list[list[bool]], inputs: list[Array]) -> Any:
        whole = [x if own else jnp.broadcast_to(x, (size, *x.shape)) for x, own in zip(inputs, mapped[0], strict=True)]
        outputs = on_batch([x.reshape(-1, *x.shape[2:]) for x in whole])
        return [x.reshape(size, -1, *x.shape[1:]) for x in outputs], [True] * len(outputs)

    outputs = on_batch([x[None] for x in (*constants, *jax.tree.leaves((carry, xs)))])
    return jax.tree.unflatten(jax.tree.structure(shapes), [x[0] for x in outputs])


def _run(program: Program, interpreted: bool, inputs: list[Array]) -> list[Array]:
    (batch, length), width = inputs[-1].shape[:2], power_of_two(program.states)
    together = THREADS // width
    blocks = -(-batch // together)

    def enter(x: Array, like: Any) -> Array:
        x = x.astype(_stored(x.dtype)).reshape(
            batch, -1, program.rows(like.shape), like.size // program.rows(like.shape)
        )
        x = jnp.broadcast_to(x, (*x.shape[:3], program.states))
        x = jnp.pad(x, ((0, blocks * together - batch), (0, 0), (0, 0), (0, width - program.states)))
        return jnp.moveaxis(x.reshape(blocks, together, *x.shape[1:]), 1, -1).reshape(blocks, *x.shape[1:3], THREADS)

    def leave(x: Array, like: Any, timed: bool) -> Array:
        x = jnp.moveaxis(x.reshape(*x.shape[:3], width, together), -1, 1).reshape(-1, *x.shape[1:3], width)
        x = x[:batch, :, :, : like.size // program.rows(like.shape)]
        return x.reshape(batch, *(length,) * timed, *like.shape).astype(like.dtype)

    outputs = [(x, i >= program.carried) for i, x in enumerate(program.step.out_avals)]
    types = [
        jax.ShapeDtypeStruct((blocks, length if timed else 1, program.rows(x.shape), THREADS), _stored(x.dtype))
        for x, timed in outputs
    ]
    operands = [
        jnp.arange(THREADS, dtype=jnp.int32) // together,
        *map(enter, inputs, program.step.in_avals, strict=True),
    ]
    kernel = functools.partial(_on_gpu, program, types, interpreted)
    with jax.enable_x64(False):
        if interpreted:
            found = kernel(*operands)
        else:
            found = lax.platform_dependent(*operands, cuda=kernel, default=functools.partial(_on_arrays, program))
    return [leave(x, *output) for x, output in zip(found, outputs, strict=True)]


def _on_gpu(program: Program, types: list[Any], interpreted: bool, *operands: Array) -> list[Array]:
    """The kernel."""

    def body(own: Any, *refs: Any) -> None:
        block, inputs, (*outputs, floats, integers) = (
            lax.axis_index("block"),
            refs[: -len(types) - 2],
            refs[-len(types) - 2 :],
        )

        def rotations(x: Array) -> list[Array]:
            """Written twice over in shared memory, any slice of it is a rotation."""
            shared = floats if x.dtype == jnp.float32 else integers
            plgpu.commit_smem()  # a barrier: every thread has read the last exchange
            shared[:THREADS] = shared[THREADS:] = x.astype(shared.dtype)
            plgpu.commit_smem()
            return [x, *(shared[i : i + THREADS].astype(x.dtype) for i in program.offsets[1:])]

        def load(refs: Any, t: Any) -> Registers:
            return [[ref[block, t, row] for row in range(ref.shape[2])] for ref in refs]

        def when_needed(ref: Any, t: Any) -> list[Register]:
            return [functools.cache(functools.partial(ref.__getitem__, (block, t, row))) for row in range(ref.shape[2])]

        def store(refs: Any, t: Any, values: Registers) -> None:
            for ref, registers in zip(refs, values, strict=True):
                for row, x in enumerate(registers):
                    ref[block, t, row] = x

        (constants, starts, xs), states = program.split(inputs), own[...]
        # An input is loaded a position ahead, to hide the wait for memory, if it is small beside the free registers.
        length, small = xs[0].shape[1], (REGISTERS - sum(x.shape[2] for x in starts)) // 8
        early = [x for x in xs if x.shape[2] <= small]

        def position(i: Any) -> Any:
            return length - 1 - i if program.reverse else i

        def step(i: Array, state: tuple[Registers, Registers]) -> Any:
            fetched, following = iter(state[1]), load(early, position(jnp.minimum(i + 1, length - 1)))
            here = [next(fetched) if x.shape[2] <= small else when_needed(x, position(i)) for x in xs]
            carry, ys = program.run(states, rotations, [when_needed(x, 0) for x in constants], state[0], here)
            store(outputs[program.carried :], position(i), ys)
            return carry, following

        carry, _ = lax.fori_loop(0, length, step, (load(starts, 0), load(early, position(0))))
        store(outputs[: program.carried], 0, carry)

    # Threads meet only in `rotations`, which has its own barriers.
    options = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True)
    kernel = plgpu.kernel(
        body,
        out_type=types,
        scratch_types=[plgpu.SMEM((2 * THREADS,), dtype) for dtype in (jnp.float32, jnp.int32)],
        grid=types[0].shape[:1],
        grid_names=("block",),
        compiler_params=options,
        interpret=plgpu.InterpretGPUParams() if interpreted else None,
    )
    return list(kernel(*operands))


def _on_arrays(program: Program, own: Array, *operands: Array) -> list[Array]:
    """The threads' code without a GPU, in an ordinary scan."""

    def rotations(x: Array) -> list[Array]:
        return [jnp.roll(x, -i) for i in program.offsets]

    def block(*inputs: Array) -> list[Array]:
        def step(carry: Registers, position: list[Array]) -> Any:
            return program.run(own, rotations, [list(x[0]) for x in constants], carry, [list(x) for x in position])

        constants, starts, xs = program.split(inputs)
        carry, ys = lax.scan(step, [list(x[0]) for x in starts], xs, reverse=program.reverse)
        return [*(jnp.stack(x)[None] for x in carry), *(jnp.stack(y, 1) for y in ys)]

    return jax.vmap(block)(*operands)


def _stored(dtype: Any) -> Any:
    """Memory holds 32-bit words."""
    return np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32
