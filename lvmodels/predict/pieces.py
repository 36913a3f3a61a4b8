from lvmodels.integrate.posterior import Target  # noqa: F401
