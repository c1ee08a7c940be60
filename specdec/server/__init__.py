"""`specdec serve`: OpenAI's interface on our own engine."""
