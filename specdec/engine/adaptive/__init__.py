"""Choosing each round's drafter and draft length."""
