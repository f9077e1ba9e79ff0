"""Plumbing that knows nothing of hidden Markov models."""
