"""Searching over a config's values with Optuna."""
