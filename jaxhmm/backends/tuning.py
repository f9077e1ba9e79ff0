"""Every threshold of the back ends, with its reason. The times are from AMD EPYCs, with AVX-512 or AVX2."""

import math

from jaxhmm.backends.job import Job, power_of_two

# Choosing a back end

TUNED_COMPILATION = {False: 1.2, True: 2.5}  # seconds that an HMM's and an HSMM's tuned programs take to compile
RUNS_OF_A_SEQUENCE = 16  # how often a call is taken to be repeated, where nothing else is known
RUNS_OF_A_BATCH = 100
BORROWING = 1 / 8  # what an HSMM's likelihood or posterior loses by the tuned scan of counts, beside the plain scan
RUNS_WHEN_TRACED = 400  # a function under the user's `jit`, which is usually a training step


def plain_seconds(job: Job) -> float:
    """About how much longer the plain scan takes. It is counted and never timed, so load cannot change a result."""
    states = padded_states(job.states) if job.rows <= ROWS_IN_TURN and not job.longest else job.states
    cell = 3e-9 * states**2 + 1e-8 * job.longest * states
    if job.rows <= ROWS_IN_TURN:  # beside the time to compile, a lone HMM's steps measure twice this count
        return job.rows * (2e-4 + job.length * (5e-8 + cell) * (1 if job.longest else 2))
    return job.length * (3e-6 + job.rows * (2e-8 + cell))


# Shapes. Each costs a compilation and keeps its memory for good, so there must be few.

ROWS_IN_TURN = 16  # sequences that the plain scan runs one by one, all with the program of a single sequence
COARSE_LENGTHS = 2**12, 2**17  # a single sequence is padded to these. Its scans stop where the padding starts
MOST_COARSE = 2**21  # numbers in such a padded sequence
MOST_SHARING_STATES = 8  # up to here a single sequence's states are padded, so that they share their scans
SHORTEST_PADDED = 64
FINELY_PADDED = 2**16  # beyond this length, padding to a power of 2 would cost more than compiling
EXACT_SHAPES = 4  # large shapes that a process compiles as they are, which saves copying them, before it pads them
LEAST_EXACT = 2**14  # positions in such a shape
MOST_STAGED = 2**19  # numbers in a lone sequence whose tuned scans are compiled apart from its scores, and quickly
LEAST_EFFORT = 2**15  # numbers up to which unoptimised machine code, at a third of the compilation, runs in under 1 ms

# Pieces

CPU_PIECE = 2**20  # positions times states: a piece's arrays then stay near the cache
PLAIN_PIECE = 2**24  # numbers that the plain scan stores for a piece
SMALLEST_PIECE = 2**15  # anything less is done before another thread could start on it

# The CPU's kernels

CHUNK_BYTES = 127 * 1024  # XLA does not fuse a loop that touches larger arrays
LANES = 64  # LLVM unrolls shorter loops before it can vectorise them
LARGEST_WINDOW = 4096  # rows times states. LANES larger ones would not fit the cache
LARGEST_TILE = 6 * 2**20  # numbers in an array of LANES sequences. Larger ones get fresh pages from the system
FRESH_PAGES = 2  # how many times as long that makes a posterior take
MARKOV_BLOCK = 8  # positions in a block of an HMM
PLAIN_RUN = 128  # steps of the plain scan in one kernel
ROWS_PER_PASS = 8  # terms of a reduction that are added in one pass over memory
WIDE_STATES, WIDE_ROWS = 32, 4  # from here on, a matrix library beats fused loops
MOST_UNROLLED = 2000  # operations in a step of online EM that is rewritten entry by entry: about 3 states
LEAST_SPANNED = 2**18  # positions. Spans take a second to compile, which on fewer a whole fit would not win back
SCORED_AT_ONCE = 2**15  # scores whose derivative is taken together


def lanes_for(batch: int, states: int, semi_markov: bool) -> int:
    """Whether a CPU should vectorise over LANES sequences or over the states of one: the cheaper, as measured."""
    together, alone = _costs(batch, states, semi_markov)
    return LANES if together < alone else 1


def _costs(batch: int, states: int, semi_markov: bool) -> tuple[float, float]:
    """Of a position of a batch, either way. One state in one lane costs 1."""
    alone = min(1.35 * padded_states(states), 24) if semi_markov else 1.2 * padded_states(states) + 22
    return -(-batch // LANES) * LANES * states, batch * alone


def padded_states(states: int) -> int:
    return 4 if states <= 4 else -(-states // 8) * 8


def block_width(longest: int) -> int:
    """The positions in a block. An HSMM's balances the work on old segments and on recent ones."""
    return min(max(2, 2 * round(math.sqrt(longest) / 2)), 32) if longest else MARKOV_BLOCK


def forgetting(job: Job) -> int:
    """Positions in which most chains forget their start."""
    return max(96, 8 * job.longest)


def span_passes(job: Job) -> int:
    """How often the LANES spans of a sequence may be scanned before they must agree; or 0 if they gain too little.

    Each pass lengthens the overlap by a span. Together they cost little more than the scan that they replace.
    """
    again = LANES * forgetting(job) / max(job.length, 1)  # the share of the positions that are scanned twice
    together, alone = _costs(job.rows, job.states, bool(job.longest))
    together *= FRESH_PAGES if job.traces and LANES * job.numbers > LARGEST_TILE else 1
    gain = min(together, alone) / (job.rows * job.states * (1.1 + again))
    suited = gain > 1.3 and again <= 1 and job.longest * job.states <= LARGEST_WINDOW
    return min(round(2 * gain), 8) if suited and job.rows * job.length >= LEAST_SPANNED else 0


def stretch_span(job: Job) -> int:
    """A power of 2 of blocks, which every layout cuts into chunks without padding."""
    width, least = block_width(job.longest), 8 * max(forgetting(job), job.states)
    span = width * power_of_two(-(-max(CPU_PIECE // (2 * LANES * job.states), least) // width))
    return span if job.length > 2 * LANES * span and job.longest * job.states <= LARGEST_WINDOW else 0


# Accelerators. These rest on counts of kernels and bytes for an H100: none has been measured on one.

GPU_PIECE = 2**29  # numbers that a forward pass may keep for the backward one
GPU_WIDTH = 2**18  # numbers in a step that keep a card busy. Below that, a step costs its launches alone
GPU_UNROLLED = 10  # positions in an iteration of a loop, which takes two or three launches of its own
GPU_OVERLAP = 1024  # positions in which nearly every model forgets, if that is 16 durations or more
KERNEL_STATES, KERNEL_LONGEST = 16, 64  # near these, a thread's share of a step outgrows its registers


def gpu_rows(job: Job) -> int:
    """How many sequences to take at once."""
    pieces = -(-job.rows // max(GPU_PIECE // (job.kept if job.traces else job.numbers), 1))
    return -(-job.rows // pieces)


def doubles(job: Job) -> bool:
    """Whether merging positions in pairs beats stepping through them."""
    step = job.rows * job.states**2
    return not job.longest and step <= GPU_WIDTH and 2 * step * job.length <= GPU_PIECE


def gpu_spans(job: Job) -> int:
    """Into how many overlapping spans to cut each sequence. Each is scanned twice, so fewer than 4 gain little."""
    idle = GPU_WIDTH // (job.rows * job.states * max(job.longest, job.states))
    count = min(idle, job.length // max(GPU_OVERLAP, 16 * job.longest))
    return count if count >= 4 else 1


def fits_a_kernel(job: Job) -> bool:
    return job.states <= KERNEL_STATES and job.longest <= KERNEL_LONGEST and job.kept <= GPU_PIECE
