"""Export heads for serving engines, and publish them to the Hugging Face Hub."""
