"""Prompts: from files, data sets or the target itself, to the token ids that serving would send."""
