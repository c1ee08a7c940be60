"""Drafters: the proposers of draft tokens, which the target model then verifies."""
