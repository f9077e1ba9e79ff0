"""The forward and backward equations of PASS, transcribed into plain NumPy with their own 1-based indices.

`p[j][d]` is the probability that state j lasts d bases, and `b(j, first, last)` that it emits bases first to last.
"""

import numpy as np

N = 11


def forward(p, b, T):
    alpha = np.zeros((T + 1, N + 1))
    for t in range(1, T + 1):
        alpha[t, 1] = p[1][t] * b(1, 1, t)
        for j in range(2, N + 1):
            for d in range(1, min(len(p[j]) - 1, t - 1) + 1):
                if p[j][d]:
                    before = alpha[t - d, j - 1]
                    if j % 2 == 0 and j > 2:
                        before += alpha[t - d, j - 2] * p[j - 1][0]
                    alpha[t, j] += before * p[j][d] * b(j, t - d + 1, t)
    return alpha


def backward(p, b, T):
    beta = np.zeros((T + 2, N + 1))
    for t in range(T, 0, -1):
        beta[t, N] = p[N][T - t + 1] * b(N, t, T)
        for j in range(1, N):
            for d in range(1, min(len(p[j]) - 1, T - t) + 1):
                if p[j][d]:
                    after = beta[t + d, j + 1]
                    if j % 2 == 0 and j < N - 1:
                        after += p[j + 1][0] * beta[t + d, j + 2]
                    beta[t, j] += b(j, t, t + d - 1) * p[j][d] * after
    return beta


def site_posterior(p, alpha, beta):
    """P(state 8 ends at t). The second term is for the paths on which state 9 is empty."""
    return alpha[1:, 8] * (beta[2:, 9] + p[9][0] * beta[2:, 10]) / alpha[-1, N]
