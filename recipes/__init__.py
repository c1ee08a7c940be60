"""The packaged recipes. Installed as `specdec.recipes`."""
