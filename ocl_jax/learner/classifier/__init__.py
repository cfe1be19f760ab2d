"""The head and the unknown flag on frozen features, and how they are fitted."""
