"""Grading a model on labelled windows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxhmm._utils.threads import in_threads
from jaxhmm.polya import tape
from jaxhmm.polya.bases import OUTSIDE, UNKNOWN
from jaxhmm.polya.examples import ENOUGH, HALF, SITE, Examples, has_flanks
from jaxhmm.polya.model import SiteModel
from jaxhmm.polya.peaks import NEAR, RADIUS, find_peaks

FLANK = 150  # a site competes with the positions this near it, and false calls are counted this near a control
SLACK = 5  # sites are told from controls by the best score this near
ENDS = (0, 5, 10, 19, 40, 60, 80, 99)  # how many bases follow a site in the records from which `find_ending` learns
MOST, ROUNDS = 2000, 5  # sites that it looks at, and passes over ENDS


def evaluate(model: SiteModel, sets: Sequence[Examples], threshold: float | None = None) -> list[dict[str, Any]]:
    """Grade a model on labelled windows.

    Args:
        model: From `load`, `fit` or `calibrate`.
        sets: From `from_genome` or `from_fasta`.
        threshold: The least score of a call; by default the model's own.

    Returns:
        One row for each set, with its `source`, `kind` and number of `windows`, and these shares.

        For sites:
            within_10, exact: The top score within 150 bases is within 10 of the site; is on it.
            chance: `within_10` of a random guess, which is higher where records are short.
            sensitivity: A site is called within 10 bases.
        For controls:
            balanced: Sensitivity where it equals specificity, against the sites of the same file, or else all.
            false_per_kb: Calls on that strand within 150 bases of a control, for each 1,000 known bases.

    Example:
        >>> sets = jh.polya.from_fasta("examples/arabidopsis_excerpt.fa", at=5945)
        >>> (row,) = jh.polya.evaluate(jh.polya.load("arabidopsis"), sets)
        >>> row["kind"], row["windows"], row["chance"]
        ('site', 1, 0.07)
    """
    threshold = model.checked_threshold(threshold)
    graded = [(x, *_scores_and_peaks(model, x.codes)) for x in sets]
    sites = [(x.source, _about(scores, SLACK).max(1)) for x, scores, _ in graded if x.kind == SITE]
    rows = []
    for x, scores, peaks in graded:
        called = (peaks >= threshold) & (peaks > -np.inf)
        codes = _about(x.codes, FLANK)
        if x.kind == SITE:
            miss = np.abs(scores.argmax(1) - FLANK)
            figures = {"within_10": (miss <= NEAR).mean(), "exact": (miss == 0).mean()}
            figures["chance"] = ((_about(codes, NEAR) != OUTSIDE).sum(1) / (codes != OUTSIDE).sum(1)).mean()
            figures["sensitivity"] = _about(called, NEAR).any(1).mean()
        else:
            rivals = [best for source, best in sites if source == x.source] or [best for _, best in sites]
            figures = {"balanced": _balanced(np.concatenate(rivals), _about(scores, SLACK).max(1))} if rivals else {}
            figures["false_per_kb"] = 1000 * called.sum() / max(int((codes < UNKNOWN).sum()), 1)
        rounded = {name: round(float(value), 3) for name, value in figures.items()}
        rows.append({"source": x.source, "kind": x.kind, "windows": len(codes), **rounded})
    return rows


def find_threshold(model: SiteModel, sets: Sequence[Examples]) -> float:
    """The threshold that half of the sites reach within 10 bases, going by those with flanks if there are enough."""
    codes = np.concatenate([x.codes for x in sets if x.kind == SITE])
    flanked = has_flanks(codes)
    scores, _ = _scores_and_peaks(model, codes[flanked] if flanked.sum() >= ENOUGH else codes)
    return round(float(np.median(_about(scores, NEAR).max(1))), 2)


def find_ending(model: SiteModel, sets: Sequence[Examples]) -> np.ndarray:
    """(E,) what to add to the score of a site that only 0, 1, ... bases follow, so that half still reach the threshold.

    The bases after a site add to its score, and a transcript lacks them. So the sites of `sets` are cut off at each of
    ENDS in turn. What is added at one distance also counts at its neighbours, so it is found in small steps.
    """
    sites, before = np.concatenate([x.codes for x in sets if x.kind == SITE]), model.scorer.context[0] + NEAR
    longest = min(model.scorer.context[1], ENDS[-1])
    scores = {}  # for each d, those of the bases from NEAR before a site to NEAR after it, or to the end
    for d in (d for d in ENDS if d < longest):
        long_enough = sites[sites[:, HALF + d] != OUTSIDE][:MOST]
        if len(long_enough) >= min(ENOUGH, len(sites)):
            cut = long_enough[:, HALF - before : HALF + d + 1]
            cut = np.pad(cut, ((0, 0), (0, model.scorer.context[1])), constant_values=OUTSIDE)
            found = tape.score(model.scorer, cut.ravel()).reshape(cut.shape)
            scores[d] = found[:, before - NEAR : before + min(d, NEAR) + 1]

    knots, added = [*scores, min(longest, 2 * max(scores) + 1)], np.zeros(len(scores) + 1)
    for _ in range(ROUNDS):
        for i, (d, near) in enumerate(scores.items()):
            raised = near + np.interp(d + NEAR - np.arange(near.shape[1]), knots, added)[None]
            added[i] = max(added[i] + (model.threshold - np.median(raised.max(1))) / 2, 0)
    return np.interp(np.arange(knots[-1]), knots, added).astype(np.float32)


def as_table(rows: Sequence[dict[str, Any]]) -> str:
    """Grades in aligned columns.

    Args:
        rows: From `evaluate`, or from a model's `provenance`.

    Returns:
        A line of names, and one for each row.

    Example:
        >>> print(jh.polya.as_table([{"kind": "site", "within_10": 0.4}, {"kind": "cds"}]))
        kind  within_10
        site  0.400
        cds   -
    """
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [columns, *([_cell(row.get(name, "-")) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in cells)


def _scores_and_peaks(model: SiteModel, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(N, 2 FLANK + 1) scores about the labelled bases; and the same with -inf wherever there is no peak."""
    windows = _about(codes, FLANK + RADIUS + max(model.scorer.context))

    def work(part: np.ndarray) -> np.ndarray:
        scores = np.where(part.ravel() == OUTSIDE, -np.inf, model.score_codes(part.ravel()))
        peaks, found = np.full_like(scores, -np.inf), find_peaks(scores, part.ravel(), -np.inf)
        peaks[found] = scores[found]
        return np.stack([_about(x.reshape(part.shape), FLANK) for x in (scores, peaks)])

    parts = np.array_split(windows, -(-windows.size // tape.LENGTH))
    scores, peaks = np.concatenate(list(in_threads(work, parts)), 1)
    return scores, peaks


def _about(x: np.ndarray, radius: int) -> np.ndarray:
    middle = x.shape[1] // 2
    return x[:, middle - radius : middle + radius + 1]


def _balanced(sites: np.ndarray, controls: np.ndarray) -> float:
    cuts = np.sort(sites)
    sensitivity = 1 - np.searchsorted(cuts, cuts) / len(cuts)
    return np.minimum(sensitivity, np.searchsorted(np.sort(controls), cuts) / len(controls)).max()


def _cell(value: Any) -> str:
    return f"{value:.3f}" if isinstance(value, float) else str(value)
