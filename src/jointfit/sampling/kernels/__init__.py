"""The Markov kernels."""
