"""How a function of whole arrays becomes a map with derivatives, and how its calls are run at once."""
