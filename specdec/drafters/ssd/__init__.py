"""Speculative speculative decoding (SSD): draft on another device while the target verifies."""
