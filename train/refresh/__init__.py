"""`specdec refresh`: continue a head on new logged requests, and promote it if it is better."""
