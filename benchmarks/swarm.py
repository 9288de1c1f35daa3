"""Compare particle swarm optimization with random search: the median of the minimum found, over many seeds."""

import numpy as np

from kagglekit.tuning import Swarm

SEED_COUNT = 500
DIMENSION_COUNT = 4
PARTICLE_COUNT = 5
ITERATION_COUNT = 6


def compute_sphere(x):
    return (x**2).sum(-1)


def compute_rosenbrock(x):
    return (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(-1)


def compute_rastrigin(x):
    return (x**2 + 10 - 10 * np.cos(2 * np.pi * x)).sum(-1)


def compute_ackley(x):
    return 20 + np.e - 20 * np.exp(-0.2 * (x**2).mean(-1) ** 0.5) - np.exp(np.cos(2 * np.pi * x).mean(-1))


# Each objective, with half the width of its customary domain.
OBJECTIVES = {
    "sphere": (compute_sphere, 5.12),
    "rosenbrock": (compute_rosenbrock, 2.048),
    "rastrigin": (compute_rastrigin, 5.12),
    "ackley": (compute_ackley, 32.8),
}


def run_searches(objective, half_width, seed):
    """Return the minimum found by the swarm, and by random search with as many evaluations."""
    rng = np.random.default_rng([1, seed])
    # An optimum at the center of the search space would favor the swarm.
    origin = rng.uniform(0.3, 0.7, DIMENSION_COUNT)

    def evaluate_positions(positions):
        return objective((positions - origin) * 2 * half_width)

    swarm = Swarm(PARTICLE_COUNT, DIMENSION_COUNT, seed)
    swarm_values = []
    for _ in range(ITERATION_COUNT):
        values = evaluate_positions(swarm.positions)
        swarm_values.append(values)
        swarm.move(-values)  # The swarm maximizes.
    random_values = evaluate_positions(rng.random((PARTICLE_COUNT * ITERATION_COUNT, DIMENSION_COUNT)))
    return np.min(swarm_values), random_values.min()


def main():
    for name, (objective, half_width) in OBJECTIVES.items():
        minima = [run_searches(objective, half_width, seed) for seed in range(SEED_COUNT)]
        swarm_median, random_median = np.median(minima, axis=0)
        print(f"{name}: swarm {swarm_median:.2f}, random {random_median:.2f}")


if __name__ == "__main__":
    main()
