from lvmodels.estimate.mcem.fitting import Schedule as Schedule
