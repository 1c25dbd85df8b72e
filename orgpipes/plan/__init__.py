"""From what is wanted, live and in the state to a plan. `gather` reads, and `executor` carries it out."""
