"""The narrow waist: all that models offer, and all that engines may assume."""

import jax

# Factorisations of ill-conditioned Gram matrices need doubles; single precision is asked for where it is safe.
jax.config.update("jax_enable_x64", True)
# A GPU would else multiply singles as TF32, with 10 bits where the check on single precision counts on 23.
jax.config.update("jax_default_matmul_precision", "highest")
# Host loops wait for every result, so handing each call to another thread would only add its latency.
jax.config.update("jax_cpu_enable_async_dispatch", False)
