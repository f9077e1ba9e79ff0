"""Random DNA, random models, and their scores base by base."""

import itertools

import numpy as np

from jaxhmm.polya import SiteModel
from jaxhmm.polya.scorer import Weights

COMPLEMENTS = str.maketrans("ACGTacgt", "TGCAtgca")


def dna(rng, length, probs=(0.3, 0.15, 0.15, 0.4)):
    return "".join(rng.choice(list("ACGT"), length, p=probs))


def reverse_complement(sequence):
    return sequence.translate(COMPLEMENTS)[::-1]


def tabbed(text):
    """Lines of GFF, from lines with spaces between their columns."""
    return "".join("\t".join(line.split(None, 8)) + "\n" for line in text.strip().splitlines())


def small_model(rng, order, motifs=True):
    """Eleven states. Without `motifs` a signal emits alike at each position, as in the published text."""

    def tables(count):
        return np.log(rng.dirichlet(np.full(4, 3.0), (count, 4**order)))

    signals = tuple(tables(width) if motifs else tables(1).repeat(width, 0) for width in (3, 7, 1, 2, 2))
    gaps = tuple(np.log(rng.dirichlet(np.ones(longest + 1))) for longest in (4, 3, 1, 2))
    return SiteModel(Weights(tables(1)[0], signals, tables(4), gaps), ("FUE", "NUE", "CE-L", "YA", "CE-R"), 3)


def log_odds(weights, table, sequence, t):
    """Of base t under a (4^k, 4) table: 0 if it is unknown, and a mean over the unknown bases before it."""
    word = [sequence[s] if 0 <= s < len(sequence) else "N" for s in range(t - weights.order, t + 1)]
    if word[-1] == "N":
        return 0.0
    odds = (np.asarray(table, float) - weights.background).reshape((4,) * len(word))
    return np.mean([odds[x] for x in itertools.product(*(range(4) if c == "N" else ["ACGT".index(c)] for c in word))])


def placements(model, sequence, site):
    """The log-odds and the signals' starts of every placement with its anchor ending on `site`."""
    weights, widths = model.weights, [len(signal) for signal in model.weights.signals]
    for gaps in itertools.product(*(range(len(gap)) for gap in weights.gaps)):
        tables, starts = [], []
        for m, signal in enumerate(weights.signals):
            starts.append(len(tables))
            tables += [*signal, *([weights.spacers[m]] * gaps[m] if m < len(gaps) else [])]
        first = site + 1 - starts[model.anchor] - widths[model.anchor]
        odds = sum(log_odds(weights, table, sequence, first + i) for i, table in enumerate(tables))
        yield odds + sum(gap[d] for gap, d in zip(weights.gaps, gaps, strict=True)), [first + x for x in starts]
