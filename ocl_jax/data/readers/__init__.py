"""One reader for each layout.

A reader has two functions of a list of files: `matches` looks at their names only, and `read`
returns a `Source` whose images are read as they are asked for. `layouts` chooses among them.
"""
