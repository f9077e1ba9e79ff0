"""A scikit-learn estimator that takes its data as hmmlearn does. Importing this module needs scikit-learn."""

from collections.abc import Sequence
from typing import Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers
from jaxhmm.durations import Duration
from jaxhmm.emissions import Emission, Gaussian, MultivariateGaussian
from jaxhmm.fit import aic, bic, fit_em, initialize

__all__ = ["HMMEstimator"]


class HMMEstimator(DensityMixin, BaseEstimator):
    """An HMM or an HSMM, fitted by `initialize` and `fit_em`.

    The methods take `X` (N, features), the sequences end to end, and their `lengths`, which sum to N. Without
    `lengths`, `X` is one sequence. NaN is missing. As in hmmlearn, `lengths` may be the second argument. If that has
    an entry for each row, it is taken for scikit-learn's `y`, and ignored.

    Args:
        states: K.
        emissions: As for `initialize`: a family's class, a list of them, or an instance. The default is Gaussian.
        durations: For an HSMM, a class from `jaxhmm.durations`, or an instance.
        random_state: A seed, a `numpy.random.RandomState`, or None.

    Attributes:
        model_: The fitted model.
        fit_: The `Fit`, which says how it went.

    Example:
        >>> from jaxhmm.sklearn import HMMEstimator
        >>> X = np.random.default_rng(0).normal(np.tile(np.repeat([0.0, 9.0], 25), 8))[:, None]
        >>> HMMEstimator(2, random_state=0).fit(X, lengths=[150, 250]).predict(X[23:27]).tolist()
        [0, 0, 1, 1]
    """

    def __init__(
        self,
        states: int = 2,
        emissions: type[Emission] | Sequence[type[Emission]] | Emission | None = None,
        durations: type[Duration] | Duration | None = None,
        random_state: int | np.random.RandomState | None = None,
    ):
        self.states, self.emissions, self.durations, self.random_state = states, emissions, durations, random_state

    def fit(self, X: Numbers, y: Numbers | None = None, *, lengths: Numbers | None = None) -> Self:
        """Fit the model, and return the estimator."""
        sequences = self._split(X, y, lengths, reset=True)
        key = jax.random.key(check_random_state(self.random_state).randint(2**31))
        start = initialize(key, sequences, states=self.states, emissions=self._family, durations=self.durations)
        self.fit_ = fit_em(start, sequences)
        self.model_ = self.fit_.model
        return self

    def score(self, X: Numbers, y: Numbers | None = None, *, lengths: Numbers | None = None) -> float:
        """The total log-likelihood."""
        sequences = self._split(X, y, lengths)
        return float(np.sum(self.model_.log_prob(sequences), dtype=float))

    def score_samples(self, X: Numbers, lengths: Numbers | None = None) -> np.ndarray:
        """(N,) the log-likelihood of each row, given the earlier ones of its sequence."""
        sequences = self._split(X, None, lengths)
        return np.concatenate([x.log_probs for x in self.model_.filter(sequences)])

    def predict(self, X: Numbers, lengths: Numbers | None = None) -> np.ndarray:
        """(N,) the states of the most probable paths."""
        sequences = self._split(X, None, lengths)
        return np.concatenate([x.path for x in self.model_.viterbi(sequences)])

    def predict_proba(self, X: Numbers, lengths: Numbers | None = None) -> np.ndarray:
        """(N, K) the posterior probabilities of the states."""
        sequences = self._split(X, None, lengths)
        return np.concatenate([x.states for x in self.model_.posterior(sequences)])

    def sample(
        self, n_samples: int = 1, random_state: int | np.random.RandomState | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """One sequence: its `X` (n_samples, features), and its states."""
        check_is_fitted(self)
        rng = check_random_state(self.random_state if random_state is None else random_state)
        states, observations = self.model_.sample(jax.random.key(rng.randint(2**31)), n_samples)
        return np.asarray(observations).reshape(n_samples, self.n_features_in_), np.asarray(states)

    def aic(self, X: Numbers, lengths: Numbers | None = None) -> float:
        """Akaike's criterion. Lower is better."""
        sequences = self._split(X, None, lengths)
        return aic(self.fit_, sequences)

    def bic(self, X: Numbers, lengths: Numbers | None = None) -> float:
        """The Bayesian criterion. Lower is better."""
        sequences = self._split(X, None, lengths)
        return bic(self.fit_, sequences)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @property
    def _family(self) -> type[Emission] | Sequence[type[Emission]] | Emission:
        """`emissions`, with a scalar class repeated for each of several features."""
        if self.emissions is None:
            return Gaussian if self.n_features_in_ == 1 else MultivariateGaussian
        is_scalar = isinstance(self.emissions, type) and getattr(self.emissions, "vectors", None) is False
        return [self.emissions] * self.n_features_in_ if is_scalar and self.n_features_in_ > 1 else self.emissions  # type: ignore[list-item]

    def _split(self, X: Numbers, y: Numbers | None, lengths: Numbers | None, reset: bool = False) -> list[np.ndarray]:
        """`y` is scikit-learn's place for targets, which are ignored, and hmmlearn's for the lengths."""
        if not reset:
            check_is_fitted(self)
        rows = validate_data(self, X, reset=reset, dtype=[np.float64, np.float32], ensure_all_finite="allow-nan")
        if lengths is None and y is not None and len(np.atleast_1d(y)) != len(rows):
            lengths = y
        sizes = (len(rows),) if lengths is None else checks.integers("lengths", lengths)
        if sum(sizes) != len(rows):
            raise ValueError(f"lengths must sum to the {len(rows)} rows of X, but they sum to {sum(sizes)}")
        family = self._family
        takes_vectors = isinstance(family, Sequence) or (
            family.vectors if isinstance(family, type) else family.event_shape
        )
        return np.split(rows if takes_vectors or rows.shape[1] > 1 else rows[:, 0], np.cumsum(sizes)[:-1])
