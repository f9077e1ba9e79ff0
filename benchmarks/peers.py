"""dynamax and hmmlearn, each in its best form, for an HMM with Gaussian emissions and a batch (B, T)."""

import functools
import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxhmm as jh

Calls = dict[str, Callable[[], Any]]


@functools.cache
def available() -> dict[str, Callable[[jh.HMM, jax.Array], Calls]]:
    found = {}
    for name, make in {"dynamax": dynamax, "hmmlearn": hmmlearn}.items():
        if importlib.util.find_spec(name):
            found[name] = make
        else:
            print(f"| skipped: {name} is not installed | | | | |")
    if "dynamax" in found and jax.default_backend() != "cpu":
        found["dynamax, parallel"] = functools.partial(dynamax, parallel=True)
    return found


def dynamax(model: jh.HMM, y: jax.Array, parallel: bool = False) -> Calls:
    from dynamax.hidden_markov_model import inference, parallel_inference

    source = parallel_inference if parallel else inference
    point = model.initial, model.transitions, model.emissions.mean, model.emissions.variance

    def batched(function: Callable[..., Any]) -> Callable[..., Any]:
        def one(point: Any, y: jax.Array) -> Any:
            initial, transitions, mean, variance = point
            return function(
                initial, transitions, -0.5 * ((y[:, None] - mean) ** 2 / variance + jnp.log(2 * jnp.pi * variance))
            )

        return jax.vmap(one, (None, 0))

    log_prob = batched(lambda *x: source.hmm_filter(*x).marginal_loglik)

    def em_step(point: Any, y: jax.Array) -> Any:
        found = batched(inference.hmm_two_filter_smoother)(point, y)
        weights, moves = found.smoothed_probs, found.trans_probs.sum(0)
        weight, first, second = (jnp.einsum("btk,bt->k", weights, y**power) for power in range(3))
        return moves / moves.sum(1, keepdims=True), first / weight, second / weight - (first / weight) ** 2

    functions = {
        "log_prob": log_prob,
        "posterior": batched(lambda *x: source.hmm_smoother(*x).smoothed_probs),
        "jit(grad)": jax.grad(lambda *x: log_prob(*x).sum()),
        "viterbi": batched(inference.hmm_posterior_mode),
        "EM step": em_step,
        "filter": batched(source.hmm_filter),  # with the predictions, as ours
        "sample_path": batched(lambda *x: inference.hmm_posterior_sample(jax.random.key(0), *x)[1]),
    }
    return {work: functools.partial(jax.jit(function), point, y) for work, function in functions.items()}


def hmmlearn_model(model: jh.HMM, iterations: int = 1) -> Any:
    from hmmlearn.hmm import GaussianHMM

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    peer = GaussianHMM(model.num_states, implementation="scaling", init_params="", n_iter=iterations, tol=-np.inf)
    laws = (np.asarray(x, float) for x in (model.initial, model.transitions))
    peer.startprob_, peer.transmat_ = (x / x.sum(-1, keepdims=True) for x in laws)
    peer.means_, peer.covars_ = (
        np.asarray(x, float)[:, None] for x in (model.emissions.mean, model.emissions.variance)
    )
    return peer


def hmmlearn(model: jh.HMM, y: jax.Array) -> Calls:
    data, peer = (np.asarray(y, float).reshape(-1, 1), [y.shape[1]] * len(y)), hmmlearn_model(model)
    return {
        "log_prob": lambda: peer.score(*data),
        "posterior": lambda: peer.predict_proba(*data),
        "viterbi": lambda: peer.predict(*data),
        "EM step": lambda: hmmlearn_model(model).fit(*data).means_,
    }


def whole_fits(model: jh.HMM, y: jax.Array, iterations: int) -> Calls:
    """Each library's own EM, from `model`."""

    def with_dynamax() -> Any:
        from dynamax.hidden_markov_model import DiagonalGaussianHMM

        peer = DiagonalGaussianHMM(model.num_states, 1)
        start = peer.initialize(
            initial_probs=model.initial,
            transition_matrix=model.transitions,
            emission_means=model.emissions.mean[:, None],
            emission_scale_diags=jnp.sqrt(model.emissions.variance)[:, None],
        )
        return peer.fit_em(*start, y[..., None], num_iters=iterations, verbose=False)

    def with_hmmlearn() -> Any:
        return hmmlearn_model(model, iterations).fit(np.asarray(y, float).reshape(-1, 1), [y.shape[1]] * len(y)).means_

    return {
        name: fit for name, fit in {"dynamax": with_dynamax, "hmmlearn": with_hmmlearn}.items() if name in available()
    }
