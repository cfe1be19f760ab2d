"""Says of each image file which class and which part it is in, for runs and model folders alike.

`importers` joins what class `folders` and `tables` say into a `Manifest`. `rules` refuses what
could be read in several ways, and a `Layout` holds the options with which a user settles that.
"""
