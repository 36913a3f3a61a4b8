"""Checks on a family's derivatives."""

from itertools import combinations_with_replacement

import numpy as np


def flat(found):
    first = {(number,): term for number, term in found.first.items()}
    return {(): found.value, **first, **found.second, **found.third}


def assert_derivatives_match_differences(family, y, trials, eta, step=1e-4, tolerance=2e-6):
    table = flat(family.derivatives(y, trials, eta, 3))
    for number in range(len(eta)):
        up, down, far_up, far_down = (
            flat(family.derivatives(y, trials, [*eta[:number], moved, *eta[number + 1 :]], 2))
            for moved in (eta[number] + n * step for n in (1, -1, 2, -2))
        )
        for size in range(3):
            for key in combinations_with_replacement(range(len(eta)), size):
                near = up.get(key, 0) - down.get(key, 0)
                far = far_up.get(key, 0) - far_down.get(key, 0)
                difference = (8 * near - far) / (12 * step)
                exact = table.get(tuple(sorted((*key, number))), 0)
                noise = 1 + 1e-3 * np.abs(table.get(key, 0))
                error = np.abs(exact - difference) / (noise + np.abs(exact))
                assert (error < tolerance).all(), (key, number, np.max(error))
