"""Refuses a run that cannot fit this machine, before anything is allocated."""
