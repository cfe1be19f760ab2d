"""From words and flags to one checked config, and from that to a method and its tasks."""
