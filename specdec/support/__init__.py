"""Utilities that the other packages share: files, the Hub, devices and the terminal."""
