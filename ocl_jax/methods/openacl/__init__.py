"""OpenACL: the method, and what it does to its proxies between tasks."""
