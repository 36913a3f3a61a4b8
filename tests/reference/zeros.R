# Inflated, hurdle and truncated fits from glmmTMB, and censored ones from survival.
# Run from the repository's root: Rscript tests/reference/zeros.R
suppressMessages({library(glmmTMB); library(survival)})

set.seed(1)
g <- rep(1:30, each = 6)
h <- sample(12, 180, TRUE)
x <- round(rnorm(180), 2)
z <- round(rnorm(180), 2)
n <- sample(4:15, 180, TRUE)
eta <- 1 + 0.4 * x + rnorm(30, 0, 0.6)[g] + rnorm(12, 0, 0.4)[h]
kept <- runif(180) > plogis(-0.8 + 0.6 * z + rnorm(30)[g])
top <- ifelse(z > 0, 2, 3)
data <- data.frame(
  g, h, x, z, n, top, poisson = rpois(180, exp(eta)) * kept,
  negbin = rnbinom(180, size = 3, mu = exp(eta)) * kept, binomial = rbinom(180, n, plogis(eta - 1)) * kept,
  gamma = signif(rgamma(180, 3, 3 / exp(eta)), 5) * kept, gaussian = round(eta + rnorm(180), 3))

mixed <- function(formula, family, zeros = ~0, rows = data) {
  fit <- glmmTMB(formula, rows, family, ziformula = zeros)
  table <- do.call(rbind, coef(summary(fit))[c("cond", "zi")])
  list(llf = logLik(fit), coefficients = table[, 1], errors = table[, 2],
       means = head(predict(fit, re.form = NA, type = "response")))
}
tobit <- with(data, survreg(
  Surv(ifelse(gaussian <= 0.5, NA, pmin(gaussian, top)), ifelse(gaussian >= top, NA, pmax(gaussian, 0.5)),
       type = "interval2") ~ x, dist = "gaussian"))
cases <- list(
  data = data,
  inflated_poisson = mixed(poisson ~ x + (1 | g), poisson(), ~ z + (1 | g)),
  inflated_negbin = mixed(negbin ~ x + (1 | g), nbinom2(), ~z),
  inflated_binomial = mixed(cbind(binomial, n - binomial) ~ x + (1 | g), binomial(), ~z),
  inflated_crossed = mixed(poisson ~ x + (1 | g) + (1 | h), poisson(), ~z),
  hurdle_poisson = mixed(poisson ~ x + (1 | g), truncated_poisson(), ~ z + (1 | g)),
  hurdle_gamma = mixed(gamma ~ x + (1 | g), ziGamma("log"), ~z),
  truncated_negbin = mixed(negbin ~ x + (1 | g), truncated_nbinom2(), rows = subset(data, negbin > 0)),
  tobit = list(llf = logLik(tobit), coefficients = coef(tobit), errors = sqrt(diag(vcov(tobit)))[1:2],
               sigma = tobit$scale)
)
numbers <- function(x) paste(signif(as.numeric(x), 9), collapse = ",")
text <- sapply(cases, function(x) paste0('"', names(x), '": [', sapply(x, numbers), "]", collapse = ", "))
writeLines(c(
  "{",
  sprintf('"%s": {%s},', names(cases), text),
  sprintf('"version": "glmmTMB %s, survival %s"', packageVersion("glmmTMB"), packageVersion("survival")),
  "}"
), "tests/reference/zeros.json")
