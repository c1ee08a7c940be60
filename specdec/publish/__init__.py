"""From a trained head to a serving engine and the Hub."""
