"""An evaluation's results, and the forms that they are shown in."""
