"""Heads for others to run: what each serving engine needs, exports, and the folder that goes to the Hub."""
