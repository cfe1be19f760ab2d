"""The online baselines of OpenACL, one file each."""
