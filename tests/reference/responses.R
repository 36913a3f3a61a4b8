# Beta, beta-binomial and negative binomial fits from glmmTMB, and partial credit from mirt.
# Run from the repository's root: Rscript tests/reference/responses.R
suppressMessages({library(glmmTMB); library(mirt)})

set.seed(1)
g <- rep(1:30, each = 5)
x <- round(rnorm(150), 2)
n <- sample(2:20, 150, TRUE)
eta <- 0.3 + 0.5 * x + rnorm(30, 0, 0.7)[g]
phi <- 6 * exp(0.5 * x)
p <- rbeta(150, phi * plogis(eta), phi * plogis(-eta))
data <- data.frame(g, x, n, beta = signif(p, 6), betabinomial = rbinom(150, n, p),
                   negbin = rnbinom(150, size = phi / 3, mu = exp(eta + 1)))

mixed <- function(formula, family) {
  fit <- glmmTMB(formula, data, family, dispformula = ~x)
  list(llf = logLik(fit), mean = glmmTMB::fixef(fit)$cond,
       dispersion = glmmTMB::fixef(fit)$disp,
       se = sqrt(diag(vcov(fit)$cond)), sd = sqrt(VarCorr(fit)$cond$g[1]))
}
gpcm <- mirt(Science, 1, "gpcm", verbose = FALSE, TOL = 1e-8, technical = list(NCYCLES = 20000))
cases <- list(
  data = data,
  beta = mixed(beta ~ x + (1 | g), beta_family()),
  betabinomial = mixed(cbind(betabinomial, n - betabinomial) ~ x + (1 | g), betabinomial()),
  negbin = mixed(negbin ~ x + (1 | g), nbinom2()),
  science = list(llf = extract.mirt(gpcm, "logLik"),
                 items = t(coef(gpcm, IRTpars = TRUE, simplify = TRUE)$items))
)
numbers <- function(x) paste(signif(as.numeric(x), 9), collapse = ",")
text <- sapply(cases, function(x) paste0('"', names(x), '": [', sapply(x, numbers), "]", collapse = ", "))
writeLines(c(
  "{",
  sprintf('"%s": {%s},', names(cases), text),
  sprintf('"version": "glmmTMB %s, mirt %s"', packageVersion("glmmTMB"), packageVersion("mirt")),
  "}"
), "tests/reference/responses.json")
