"""The choice of resolution for any `Refinable` model: at the mode first, and again at the final draws."""
