"""Corpora, audio and batches."""
