"""The server behind `specdec serve`: an OpenAI-compatible API on our own engine."""
