"""The model folder, and the model that each update left in it."""
