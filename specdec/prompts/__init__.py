"""Read prompts from files and data sets, or generate them, and tokenize them as serving would."""
