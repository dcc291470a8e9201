"""Settings for the compilation of forms."""

JIT_OPTIONS = {"timeout": 300}
"""Groups of ranks share one cache, and wait for each other's compilations. DOLFINx gives up after 10 s."""
