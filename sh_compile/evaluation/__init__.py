"""What eviction costs on a given model and text, and budgets that make it cost less."""
