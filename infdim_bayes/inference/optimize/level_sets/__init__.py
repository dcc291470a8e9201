"""The search under a level-set prior: its cost, its Newton steps, and the narrowing of the interfaces."""
