"""From prompts to packs: answers, their hidden states, and their order."""
