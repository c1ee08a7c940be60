"""Checks to make before a long run: its sizes, its memory, and that training equals drafting."""
