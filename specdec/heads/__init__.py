"""Draft heads: small networks that read the target's features and predict its next tokens."""
