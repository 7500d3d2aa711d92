"""Compiled recurrences, a folder each."""
