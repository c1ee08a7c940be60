"""The draft-and-verify engine. Without a drafter it is the baseline, and the writer of training answers."""
