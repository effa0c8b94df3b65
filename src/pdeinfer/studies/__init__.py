"""Work that simulates data or runs inference many times."""
