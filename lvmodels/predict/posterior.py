from lvmodels.integrate.choice import posterior_of


def posterior_averages(problem, values, targets):  # type: ignore
    return posterior_of(problem, values).expectations(targets)
