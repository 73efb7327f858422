"""All that knows a model family or a transformers internal."""
