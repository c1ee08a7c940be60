"""The draft-and-verify decoder. Without a drafter it is the baseline, and the writer of training data."""
