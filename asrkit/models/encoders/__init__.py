"""Encoders: features in, fewer and richer frames out."""
