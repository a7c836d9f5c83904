"""Converts checkpoints between Hugging Face's layout and other stacks', with no model built."""
