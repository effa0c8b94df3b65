# /// script
# requires-python = ">=3.12"
# dependencies = ["numpyro", "arviz"]
# ///
"""NumPyro's NUTS on an inverse Poisson B-PINN in one or two dimensions, with two hidden layers of any width.

It is tuned like ../shared/peers/bpinn_numpyro.py, which knows only one problem: derivatives in one forward sweep,
float32, identity mass, a capped tree depth, and starts for free. The clock runs over compilation, warm-up and sampling.
FOLDER holds f.csv, u.csv and starts.npy, whose rows are [k | output layer | hidden layers]. Prints one line of JSON.
"""

import argparse
import json
import time
from pathlib import Path

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import MCMC, NUTS

# On one core, a long compiled loop that is dispatched asynchronously leaks memory with every gradient.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def layers(latent, dimension, width):
    sizes = [1, width, 1, dimension * width, width, width * width]
    k, output, bias, first, first_bias, second, second_bias = jnp.split(latent, np.cumsum(sizes))
    return k, output, bias, first.reshape(dimension, width), first_bias, second.reshape(width, width), second_bias


def field(latent, points, width):
    _, output, bias, first, first_bias, second, second_bias = layers(latent, points.shape[1], width)
    return jnp.tanh(jnp.tanh(points @ first + first_bias) @ second + second_bias) @ output + bias


def source(latent, points, width):
    """The Laplacian is carried as one quantity, which spares a second derivative for each further axis."""
    k, output, bias, first, first_bias, second, second_bias = layers(latent, points.shape[1], width)
    value = jnp.tanh(points @ first + first_bias)
    slope = 1 - value**2
    jet = [value, -2 * value * slope * jnp.sum(first**2, axis=0), *(slope * along for along in first)]
    mixed, laplacian, *gradient = jnp.split(jnp.concatenate(jet) @ second, len(jet))
    value = jnp.tanh(mixed + second_bias)
    laplacian = (1 - value**2) * (laplacian - 2 * value * sum(along**2 for along in gradient))
    u = value @ output + bias
    return 0.01 * laplacian @ output + k * (jnp.tanh(u) if points.shape[1] == 1 else u**2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--width", type=int, default=50)
    parser.add_argument("--draws", type=int, default=3000)
    parser.add_argument("--depth", type=int, default=7)
    arguments = parser.parse_args()
    folder, width = arguments.folder, arguments.width
    f, u = (np.loadtxt(folder / name, np.float32, delimiter=",", skiprows=1) for name in ("f.csv", "u.csv"))

    def potential(latent):
        misfits = [
            (model(latent, rows[:, :-2], width) - rows[:, -2]) / rows[:, -1]
            for model, rows in ((source, f), (field, u))
        ]
        return (latent @ latent + sum(misfit @ misfit for misfit in misfits)) / 2

    started, cpu = time.perf_counter(), time.process_time()
    kernel = NUTS(potential_fn=potential, adapt_mass_matrix=False, max_tree_depth=arguments.depth)
    # In 2D one compiled loop over all draws runs out of memory. With a progress bar, each is a call of its own.
    bar = f.shape[1] > 3
    mcmc = MCMC(
        kernel, num_warmup=150, num_samples=arguments.draws, num_chains=2, chain_method="sequential", progress_bar=bar
    )
    mcmc.run(jax.random.key(0), init_params=jnp.array(np.load(folder / "starts.npy"), jnp.float32))
    latents = jax.block_until_ready(mcmc.get_samples(group_by_chain=True))
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    grid = np.load(folder / "grid.npy").astype(np.float32)
    fields = jax.vmap(jax.vmap(lambda latent: field(latent, grid, width)))(latents)
    watched = np.moveaxis(np.concatenate([fields, latents[..., :1]], axis=-1), -1, 0).astype(float)
    ess = float(min(min(az.ess(each), az.ess(each, method="tail", prob=(0.05, 0.95))) for each in watched))
    k = watched[-1]
    figures = {"seconds": seconds, "cpu_seconds": cpu, "ess": ess, "ess_per_second": ess / seconds}
    print(json.dumps(figures | {"k_mean": k.mean(), "k_sd": k.std()}))


if __name__ == "__main__":
    main()
