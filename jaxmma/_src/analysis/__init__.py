"""Measuring what each format would do to an array."""
