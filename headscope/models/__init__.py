"""What a model is: its anatomy, families as data, loading, and reading its weights."""
