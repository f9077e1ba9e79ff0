"""A fitted poly(A) model."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import engine
from jaxhmm._utils.threads import in_threads
from jaxhmm.polya import bases, tails, tape
from jaxhmm.polya.elements import find_elements
from jaxhmm.polya.locator import CONTEXT, Locator
from jaxhmm.polya.peaks import find_peaks
from jaxhmm.polya.scorer import Scorer, Weights
from jaxhmm.polya.utr import UTR


class Element(NamedTuple):
    """A signal's place: 0-based, `stop` excluded. It may overhang the record."""

    name: str
    start: int
    stop: int


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SiteModel:
    """A left-to-right chain of signals and gaps, in a background. Its methods read sense-strand DNA or RNA.

    Attributes:
        weights: Its log-probabilities.
        names: The signals' names, from 5' to 3'.
        anchor: The index of the signal that ends on the site.
        threshold: The score from which a peak is called a site.
        provenance: How it was fitted, on whose data, and its held-out accuracy.
        utr: Where genes end, from `calibrate`; or None.
        seen: (N,) the fingerprints of the sites that it was fitted on, by which `calibrate` tells them from others.
        locator: A second network, which only `annotate` and `calibrate` use; or None.

    Example:
        >>> jh.polya.load("arabidopsis").names
        ('FUE', 'NUE', 'CE-L', 'YA', 'CE-R')
    """

    weights: Weights
    names: tuple[str, ...]
    anchor: int
    threshold: float = 0.0
    provenance: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    utr: UTR | None = None
    seen: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint32))
    locator: Locator | None = None

    def __repr__(self) -> str:
        kind = ", with a network" * (self.weights.network is not None)
        return f"SiteModel({' '.join(self.names)}, order {self.weights.order}{kind}, threshold {self.threshold:g})"

    @property
    def scorer(self) -> Scorer:
        """The weights as look-up tables, in JAX's current precision."""
        return _scorer(self, jax.dtypes.canonicalize_dtype(float))

    def site_scores(self, sequences: Iterable[str]) -> list[np.ndarray]:
        """Score each base as a site.

        Bases beyond a sequence count as N, and so does a poly(A) tail after its first A.

        Args:
            sequences: Sense-strand DNA or RNA, as a list of strings.

        Returns:
            For each sequence (T,): the log-odds against background of a site whose YA has its A at t.

        Example:
            >>> utr = next(jh.polya.read_records("examples/arabidopsis_excerpt.fa")).sequence[5700:6050]
            >>> (scores,) = jh.polya.load("arabidopsis").site_scores([utr])
            >>> int(scores.argmax())
            246
        """
        return self._scores(_cleaned(sequences), whole=False)

    def site_posteriors(self, sequences: Iterable[str]) -> list[np.ndarray]:
        """Where the site is, given that a sequence holds one complete site.

        Args:
            sequences: Sense-strand DNA or RNA, as a list of strings.

        Returns:
            For each sequence (T,): the probability that the YA ends at t; all 0 if no site fits.

        Example:
            >>> utr = next(jh.polya.read_records("examples/arabidopsis_excerpt.fa")).sequence[5700:6050]
            >>> (posterior,) = jh.polya.load("arabidopsis").site_posteriors([utr])
            >>> round(float(posterior.sum()), 3)
            1.0
        """
        return [_normalised(scores) for scores in self._scores(_cleaned(sequences), whole=True)]

    def sites(self, sequences: Iterable[str], threshold: float | None = None) -> list[np.ndarray]:
        """Call sites.

        Args:
            sequences: Sense-strand DNA or RNA, as a list of strings.
            threshold: The least score of a site; by default the model's own.

        Returns:
            For each sequence (N,): the positions whose score reaches `threshold` and leads all within 20 bases.

        Example:
            >>> utr = next(jh.polya.read_records("examples/arabidopsis_excerpt.fa")).sequence[5700:6050]
            >>> jh.polya.load("arabidopsis").sites([utr])[0].tolist()
            [194, 246]
        """
        texts, threshold = _cleaned(sequences), self.checked_threshold(threshold)
        pairs = zip(self._scores(texts, whole=False), texts, strict=True)
        return [find_peaks(scores, bases.to_codes(text), threshold) for scores, text in pairs]

    def elements(self, sequence: str, sites: Sequence[int] | np.ndarray) -> list[list[Element]]:
        """The most probable places of the signals of given sites.

        Args:
            sequence: Sense-strand DNA or RNA.
            sites: (N,) 0-based positions.

        Returns:
            For each site, its signals from 5' to 3'.

        Example:
            >>> utr = next(jh.polya.read_records("examples/arabidopsis_excerpt.fa")).sequence[5700:6050]
            >>> jh.polya.load("arabidopsis").elements(utr, [246])[0][3]
            Element(name='YA', start=245, stop=247)
        """
        codes, positions = bases.to_codes(_readable(sequence, "sequence")), np.asarray(sites)
        if positions.ndim != 1 or np.any((positions < 0) | (positions >= len(codes)) | (positions % 1 != 0)):
            raise ValueError(f"sites must be a list of positions from 0 to {len(codes) - 1}, got {sites!r}")
        found = find_elements(self.scorer, codes, positions.astype(int)).tolist()
        return [[Element(name, *span) for name, span in zip(self.names, spans, strict=True)] for spans in found]

    def general(self, sequence: str) -> tuple[engine.Dynamics, Array, Array]:
        """The model on one sequence as an HSMM of K = 2M + 1 states, for the functions of `jaxhmm.engine`.

        Args:
            sequence: Sense-strand DNA or RNA.

        Returns:
            The dynamics, `log_emissions` (T, K) and `log_segment_ends` (T, K), as odds against background.

        Example:
            >>> dynamics, log_emissions, log_segment_ends = jh.polya.load("arabidopsis").general("ACGT" * 25)
            >>> log_emissions.shape
            (100, 11)
        """
        text, (before, after) = _readable(sequence, "sequence"), self.scorer.context
        return _general(self.scorer, bases.window(text, -before, len(text) + after))

    def posterior(self, sequence: str) -> engine.Posterior:
        """The posterior of every state of `general`.

        Args:
            sequence: Sense-strand DNA or RNA.

        Returns:
            The probabilities (T, K) of the states, with the log-odds against background as `log_prob`.

        Example:
            >>> jh.polya.load("arabidopsis").posterior("ACGT" * 25).states.shape
            (100, 11)
        """
        dynamics, emissions, ends = self.general(sequence)
        return engine.posterior(dynamics, emissions, log_segment_ends=ends)

    def checked_threshold(self, threshold: float | None) -> float:
        """`threshold`, or the model's own for None."""
        if threshold is not None and np.isnan(threshold):
            raise ValueError("threshold must be a number, got nan")
        return self.threshold if threshold is None else threshold

    def score_codes(self, codes: np.ndarray) -> np.ndarray:
        """The (T,) scores of (T,) codes, as `jaxhmm.polya.bases` numbers them."""
        scores = tape.score(self.scorer, codes)
        if self.weights.ending is not None:
            tape.add_ending(scores, codes, self.weights.ending, self.scorer.context[1])
        return scores

    def read_spans(
        self, spans: Sequence[tuple[bases.Text, int, int, str]], locate: bool = False
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each (sequence, start, stop, strand), its codes and scores from 5' to 3'. Unknown bases score -inf.

        With `locate`, the scores are blended with those of any locator.
        """
        locator = self.locator if locate else None
        before, after = map(max, self.scorer.context, CONTEXT if locator else (0, 0), strict=True)
        flanks = {"+": (before, after), "-": (after, before)}
        windows = [
            bases.window(text, start - flanks[strand][0], stop + flanks[strand][1], strand)
            for text, start, stop, strand in spans
        ]
        codes = np.concatenate(windows)
        scores = np.where(codes < bases.UNKNOWN, self.score_codes(codes), -np.inf)
        scores = locator.blend(codes, scores) if locator else scores
        edges = itertools.accumulate(map(len, windows), initial=0)
        parts = (slice(first + before, last - after) for first, last in itertools.pairwise(edges))
        return [(codes[part], scores[part]) for part in parts]

    def _scores(self, texts: list[str], whole: bool) -> list[np.ndarray]:
        scorer = self.scorer
        room = max(scorer.context)
        if not texts:
            return []
        # Cut as `scan` does, so that one long sequence uses every core.
        parts = [(text, at) for text in texts for at in range(0, len(text) or 1, tape.LENGTH)]

        def work(run: list[tuple[str, int]]) -> list[np.ndarray]:
            codes, starts = tape.join([text[max(at - room, 0) : at + tape.LENGTH + room] for text, at in run], room)
            scores = tape.score(scorer, codes, whole) if whole else self.score_codes(codes)
            spans = [(start + min(at, room), len(text) - at) for start, (text, at) in zip(starts, run, strict=True)]
            return [scores[start : start + min(count, tape.LENGTH)] for start, count in spans]

        runs = tape.pack(parts, lambda part: len(part[0]) - part[1] + room)
        scores = np.concatenate([piece for pieces in in_threads(work, runs) for piece in pieces])
        return np.split(scores, np.cumsum([len(text) for text in texts[:-1]], dtype=int))


@functools.lru_cache(8)
def _scorer(model: SiteModel, dtype: np.dtype) -> Scorer:
    with jax.ensure_compile_time_eval():
        return jax.device_put(Scorer.build(jax.tree.map(lambda x: np.asarray(x, dtype), model.weights), model.anchor))


@jax.jit
def _general(scorer: Scorer, codes: Array) -> tuple[engine.Dynamics, Array, Array]:
    (before, after), (signal, gap) = scorer.context, scorer.tracks(codes)
    signals = [signal(m, before, len(codes) - after) for m in range(len(scorer.signals))]
    gaps = [gap(m, before, len(codes) - after) for m in range(len(scorer.spacers))]
    return scorer.chain.general(jnp.stack(signals), jnp.stack(gaps))


def _cleaned(sequences: Iterable[str]) -> list[str]:
    if isinstance(sequences, str | bytes):
        raise TypeError("sequences must be a list of strings; put a single sequence in a list")
    return [_readable(sequence, f"sequences[{i}]") for i, sequence in enumerate(sequences)]


def _readable(sequence: str, name: str) -> str:
    return tails.masked(bases.clean(sequence, name))[:]


def _normalised(scores: np.ndarray) -> np.ndarray:
    peak = scores.max(initial=-np.inf)
    if peak == -np.inf:
        return np.zeros_like(scores)
    odds = np.exp(scores - peak)
    return odds / odds.sum()
