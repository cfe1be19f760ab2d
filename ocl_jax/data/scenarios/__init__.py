"""Turns a data set into a stream of tasks."""
