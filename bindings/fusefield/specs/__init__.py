"""Frozen, validated descriptions of what a configuration means: sizes, offsets and constants."""
