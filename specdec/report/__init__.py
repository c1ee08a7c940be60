"""An evaluation's result types, metrics and verdict, and their text, JSON and HTML forms."""
