"""What is checked before the long wait: sizes, memory, and that training equals drafting."""
