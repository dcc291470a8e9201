"""Models that run outside this process: separate programs, and UM-Bridge servers."""
