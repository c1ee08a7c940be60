"""`specdec train MODEL`: plan a recipe for a target and a time budget, and run it."""
