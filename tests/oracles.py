"""Independent answers, in plain NumPy and float64."""

from types import SimpleNamespace

import numpy as np
from scipy import special, stats

import jaxhmm as jh


def log(x):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(x, float))


def log_emissions(family, y):
    y = np.asarray(y, float)[:, None]
    if isinstance(family, jh.emissions.Gaussian):
        scores = stats.norm.logpdf(y, np.asarray(family.mean, float), np.sqrt(np.asarray(family.variance, float)))
    elif isinstance(family, jh.emissions.Poisson):
        scores = stats.poisson.logpmf(y, np.asarray(family.rate, float))
    else:
        y = np.where(y == -1, np.nan, y)
        scores = log(family.probs).T[np.nan_to_num(y[:, 0]).astype(int)]
    return np.where(np.isnan(y), 0, scores)


def duration_laws(family, longest):
    """P(duration = d) and P(duration >= d), each (K, at least longest + 1)."""
    if isinstance(family, jh.durations.Geometric):
        probs, tail = np.tile([0.0, 1.0], (family.num_states, 1)), np.asarray(family.rate, float)
    else:
        probs = np.asarray(family.probs, float)
        tail = np.ones(len(probs)) if family.tail is None else np.asarray(family.tail, float)
    beyond = probs[:, -1:] * (1 - tail[:, None]) ** np.arange(longest + 1)
    at_least = np.cumsum(probs[:, ::-1], 1)[:, ::-1]
    return np.hstack([probs[:, :-1], beyond * tail[:, None]]), np.hstack([at_least[:, :-1], beyond])


def segment_weights(model, length):
    """Log-weights of the first state, a transition, a segment and the last segment. An HMM's last one step."""
    initial, transitions = np.asarray(model.initial, float), np.asarray(model.transitions, float)
    if isinstance(model, jh.HMM):
        ending = closing = np.tile(np.eye(length + 2)[1], (len(initial), 1))
    else:
        ending, lasting = duration_laws(model.durations, length)
        closing = lasting if model.censored else ending
        skip = ending[:, :1] * transitions
        through = sum(np.linalg.matrix_power(skip, n) for n in range(200)) if skip.any() else np.eye(len(skip))
        initial, transitions = initial @ through, transitions @ through
    final = 1.0 if model.final is None else np.asarray(model.final, float)[:, None]
    return log(initial), log(transitions), log(ending), log(closing * final)


def enumerate_segmentations(model, scores, end_scores=None, moves=None, segment_scores=None):
    """Inference by listing every segmentation. `moves[t]` replaces the transitions after position t."""
    length, states = scores.shape
    initial, transitions, ending, closing = segment_weights(model, length)
    found = []

    def extend(start, entering, weight, segments):
        for state in range(states):
            for stop in range(start + 1, length + 1):
                total = weight + entering[state] + scores[start:stop, state].sum()
                total += (closing if stop == length else ending)[state, stop - start]
                total += 0 if end_scores is None else end_scores[stop - 1, state]
                if segment_scores is not None:
                    total += segment_scores[stop - 1, min(stop - start, segment_scores.shape[1]) - 1, state]
                if total > -np.inf and stop == length:
                    found.append((total, [*segments, (state, start, stop)]))
                elif total > -np.inf:
                    onward = transitions if moves is None else log(moves[stop - 1])
                    extend(stop, onward[state], total, [*segments, (state, start, stop)])

    extend(0, initial, 0.0, [])
    total = special.logsumexp([weight for weight, _ in found]) if found else -np.inf if length else 0.0
    result = SimpleNamespace(log_prob=total, states=np.zeros_like(scores), ends=np.zeros_like(scores), weights={})
    for weight, segments in found:
        path, ends = np.zeros(length, int), np.zeros(length, bool)
        for state, start, stop in segments:
            path[start:stop], ends[stop - 1] = state, True
        if isinstance(model, jh.HMM):
            ends = np.append(np.diff(path) != 0, True)
        result.states[np.arange(length), path] += np.exp(weight - total)
        result.ends[np.flatnonzero(ends), path[ends]] += np.exp(weight - total)
        result.weights[tuple(path), tuple(ends)] = weight
    result.best = max(result.weights.values(), default=total)
    return result


def recursion(model, scores):
    """The same by dynamic programming in the log domain, for sequences too long to enumerate."""
    length, states = scores.shape
    initial, transitions, ending, closing = segment_weights(model, length)
    longest = min(length, np.flatnonzero((np.maximum(ending, closing) > -np.inf).any(0)).max())

    def segments(start):
        """(d, K): the weights of the segments from `start` that last 1, 2, ... steps."""
        count = min(longest, length - start)
        weights = ending[:, 1 : count + 1].T.copy()
        if start + count == length:
            weights[-1] = closing[:, count]
        return weights + np.cumsum(scores[start : start + count], 0)

    def backward(add):
        starts, ends = np.zeros((2, length, states))
        for t in reversed(range(length)):
            weights = segments(t)
            starts[t] = add.reduce(weights + ends[t : t + len(weights)])
            if t:
                ends[t - 1] = add.reduce(transitions + starts[t], 1)
        return add.reduce(initial + starts[0]), ends

    total, after = backward(np.logaddexp)
    result = SimpleNamespace(log_prob=total, best=backward(np.maximum)[0], states=np.zeros_like(scores))
    before = np.full((length, states), -np.inf)
    for t in range(length):
        weights = segments(t) + (np.logaddexp.reduce(before[t - 1][:, None] + transitions) if t else initial)
        span = slice(t, t + len(weights))
        before[span] = np.logaddexp(before[span], weights)
        if total > -np.inf:
            result.states[span] += np.cumsum(np.exp(weights + after[span] - total)[::-1], 0)[::-1]
    result.ends = np.exp(before + after - total) if total > -np.inf else result.states
    return result


def path_weight(model, scores, path, ends):
    """The log-weight of one segmentation."""
    initial, transitions, ending, closing = segment_weights(model, len(path))
    stops = 1 + (np.arange(len(path)) if isinstance(model, jh.HMM) else np.flatnonzero(ends))
    states, durations = np.asarray(path)[stops - 1], np.diff(stops, prepend=0)
    assert np.array_equal(np.repeat(states, durations), path)
    segments = ending[states[:-1], durations[:-1]].sum() + closing[states[-1], durations[-1]]
    return (
        initial[states[0]]
        + transitions[states[:-1], states[1:]].sum()
        + segments
        + scores[np.arange(len(path)), path].sum()
    )


def assert_inference(model, y, tolerance, oracle=recursion, backend="auto"):
    """Check the likelihood, posterior and Viterbi path of one sequence."""
    scores = log_emissions(model.emissions, y)
    expected = oracle(model, scores)
    posterior, best = model.posterior(y, backend=backend), model.viterbi(y, backend=backend)
    close = {"rtol": tolerance, "atol": tolerance}
    np.testing.assert_allclose([model.log_prob(y, backend=backend), posterior.log_prob], expected.log_prob, **close)
    np.testing.assert_allclose(posterior.states, expected.states, atol=10 * tolerance)
    if isinstance(model, jh.HSMM) or oracle is not recursion:
        np.testing.assert_allclose(posterior.ends, expected.ends, atol=10 * tolerance)
    np.testing.assert_allclose(best.log_prob, expected.best, **close)
    if expected.best == -np.inf:
        assert (best.path == -1).all()
    elif len(y):
        np.testing.assert_allclose(
            path_weight(model, scores, np.asarray(best.path), np.asarray(best.ends)), expected.best, **close
        )
    return expected
