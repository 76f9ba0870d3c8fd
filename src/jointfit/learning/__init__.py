"""Fixing a model's constants from the training data. Start reading at `learn.py`."""
