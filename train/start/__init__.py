"""The head that a run starts from: its lineage, and its mapping to another target."""
