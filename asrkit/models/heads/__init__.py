"""Heads: a loss to train on, and what a search needs."""
