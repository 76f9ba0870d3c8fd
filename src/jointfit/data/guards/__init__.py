"""Data that could be fitted as they stand, but are almost surely not what was meant.

A guard is a function that yields doubts. `run.py` lists them, and lets confirmed ones pass.
"""
