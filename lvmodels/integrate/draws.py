from lvmodels.integrate.choice import posterior_of


def posterior_draws(problem, values, *arguments):  # type: ignore
    return posterior_of(problem, values).draws(*arguments)
