"""Forward models: each turns latents into the values of expressions. They solve, and do no inference."""
