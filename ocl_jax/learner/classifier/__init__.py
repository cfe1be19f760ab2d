"""The head on frozen features, and how it is fitted."""
