"""Rewards and judges."""
