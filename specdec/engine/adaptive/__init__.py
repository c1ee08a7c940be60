"""Adaptive speculation: choose the proposer and the draft length of each round."""
