"""Fixing a model's constants from the training data."""
