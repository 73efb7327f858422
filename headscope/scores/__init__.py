"""What heads attend to: the op, scores, patterns, retrieval and dispersion."""
