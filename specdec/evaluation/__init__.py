"""Measure drafters against plain decoding."""
