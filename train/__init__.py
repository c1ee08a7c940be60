"""Training: from a recipe to a measured head. Installed as `specdec.train`."""
