"""Fields as sums of basis functions, and expressions in them at points."""
