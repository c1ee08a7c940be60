"""HTTP clients for running serving engines, whose request formats are in `serving_engines`."""
