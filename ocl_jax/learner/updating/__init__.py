"""One update of a model: what it reads, trains and reports."""
