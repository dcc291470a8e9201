"""The memory that a job may take, and the reuse of what it has freed."""
