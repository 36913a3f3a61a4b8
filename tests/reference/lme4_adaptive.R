# Writes lme4_adaptive.json. Run from this directory: Rscript lme4_adaptive.R
library(lme4)

control <- glmerControl(optimizer = "bobyqa", tolPwrss = 1e-13, optCtrl = list(rhoend = 1e-9))
record <- function(formula, data, family, points) {
  fit <- glmer(formula, data, family, control = control, nAGQ = points)
  loglike <- as.numeric(logLik(fit))
  if (points > 1) {
    # With several points lme4 leaves out the saturated model's log-likelihood.
    loglike <- loglike + sum(dbinom(data$incidence, data$size, data$incidence / data$size, TRUE))
  }
  numbers <- function(x) paste0("[", paste(sprintf("%.9g", x), collapse = ", "), "]")
  sprintf(
    '{"llf": %.12g, "fixed": %s, "se": %s, "latent": %s}', loglike, numbers(fixef(fit)),
    numbers(sqrt(diag(as.matrix(vcov(fit))))), numbers(as.data.frame(VarCorr(fit))$sdcor)
  )
}

herds <- cbind(incidence, size - incidence) ~ period + (1 | herd)
fits <- sapply(c(1, 2, 3, 7), function(points) record(herds, cbpp, binomial, points))
names(fits) <- paste0("cbpp ", c(1, 2, 3, 7))
ticks <- TICKS ~ YEAR + I(cHEIGHT / 100) + (1 | LOCATION / BROOD)
fits["grouseticks"] <- record(ticks, grouseticks, poisson, 1)
fits["VerbAgg"] <- record(r2 ~ btype + mode + (1 + mode | id), VerbAgg, binomial, 1)

lines <- c(sprintf('"lme4": "%s"', packageVersion("lme4")), sprintf('"%s": %s', names(fits), fits))
writeLines(c("{", paste0("  ", lines, collapse = ",\n"), "}"), "lme4_adaptive.json")
