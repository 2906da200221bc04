"""Move 300 points until their Parzen estimate explains the data, with the bandwidth learnt too."""

import jax
import jax.numpy as jnp
import optax
from matplotlib.figure import Figure
from sklearn.datasets import make_moons

import jaxpr_rec as pr

data = make_moons(800, noise=0.07, random_state=0)[0]
optimizer = optax.adam(0.02)


def loss(parameters):
    h = jnp.exp(parameters["log_h"])
    # The second term draws in the points that no datum is near.
    backward = pr.criteria.parzen_log_sum(parameters["points"], data, 0.15).mean()
    return -pr.criteria.parzen_log_sum(data, parameters["points"], h).mean() - 0.1 * backward


@jax.jit
def step(parameters, state):
    value, gradient = jax.value_and_grad(loss)(parameters)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(parameters, updates), state, value


first = parameters = {"points": 0.5 + jax.random.normal(jax.random.key(0), (300, 2)), "log_h": jnp.zeros(())}
state, values = optimizer.init(parameters), []
for _ in range(200):
    parameters, state, value = step(parameters, state)
    values.append(value)

figure = Figure(figsize=(12, 3.6), layout="constrained")
*panels, curve = figure.subplots(1, 3)
for ax, shown, title in zip(panels, (first, parameters), ("Before", "After")):
    ax.scatter(*data.T, s=4, color="0.7")
    ax.scatter(*shown["points"].T, s=6)
    ax.set(title=f"{title}: h = {jnp.exp(shown['log_h']):.2f}", xlim=(-2, 3), ylim=(-1.5, 2))
curve.plot(values)
curve.set(xlabel="step", ylabel="loss")
figure.savefig("training.png", dpi=80)
