"""`specdec train MODEL`: from a target and a time budget to a recipe, and its run."""
