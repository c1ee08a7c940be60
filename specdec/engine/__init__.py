"""The draft-and-verify decoding engine.

Without a drafter it is the plain-decoding baseline, and it generates the training completions.
"""
