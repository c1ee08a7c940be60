"""`specdec refresh`: continue a head on what is new in the logs, and promote it only if it is better."""
