"""Drafters that read their target's hidden states, from the checkpoints that people publish."""
