"""The files that a model writes outside its folder."""
