"""Talking to a running serving engine."""
