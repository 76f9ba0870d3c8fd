"""Numerical checks, which pass or fail, and findings about the model."""
