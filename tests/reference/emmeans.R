# Writes emmeans.json: Rscript emmeans.R
library(emmeans)
library(lmerTest)
emm_options(lmer.df = "satterthwaite", msg.interaction = FALSE, msg.nesting = FALSE)
set.seed(1)
n <- 150
d <- data.frame(
  a = factor(sample(c("p", "q", "r"), n, TRUE, c(5, 3, 2))),
  b = factor(sample(c("u", "v", "w"), n, TRUE, c(3, 3, 4))),
  c = factor(sample(c("no", "yes"), n, TRUE, c(7, 3))),
  x = round(runif(n, 1, 9), 2), t = round(runif(n, 1, 3), 2), g = sample(15, n, TRUE))
eta <- with(d, 0.3 * (a == "q") * log(x) + 0.5 * (b == "w") - 0.4 * (c == "yes") * (a == "r"))
d$y <- round(eta + rnorm(15)[d$g] + rnorm(n), 3)
d$count <- rpois(n, d$t * exp(eta))
d$pass <- rbinom(n, 1, plogis(eta))
d$grade <- findInterval(eta + rlogis(n), c(-0.5, 1))

plain <- function(x) {
  s <- summary(x, infer = TRUE)
  first <- which(names(s) == "SE") - 1
  setNames(as.list(s[first + c(0:4, 6)]), c("estimate", "se", "df", "lower", "upper", "pvalue"))
}
mixed <- lmer(y ~ a * b + a * log(x) + b * c + (1 | g), d)
counts <- glm(count ~ a * c + x + offset(log(t)), poisson, d)
logit <- glm(pass ~ a * c + b + x, binomial, d)
ordinal <- MASS::polr(factor(grade) ~ a * c + x, d, Hess = TRUE, control = list(reltol = 1e-14))
holed <- lm(y ~ a * b + x, subset(d, a != "r" | b != "v"))
centred <- lmer(y ~ a * b + a * z + b * c + (1 | g), transform(d, z = log(x / mean(x))))
jsonlite::write_json(list(
  data = as.list(d),
  equal = plain(emmeans(mixed, ~ a)),
  observed = plain(emmeans(mixed, ~ a, weights = "proportional")),
  by = plain(emmeans(mixed, ~ a | b, at = list(x = 2))),
  tukey = plain(pairs(emmeans(mixed, ~ a | b), reverse = TRUE)),
  holm = plain(pairs(emmeans(mixed, ~ a), reverse = TRUE, adjust = "holm")),
  trend = plain(contrast(emmeans(mixed, ~ b | c), list(trend = c(-1, 0, 1)))),
  counts = plain(emmeans(counts, ~ a)),
  risks = plain(emmeans(regrid(ref_grid(logit)), ~ a)),
  ordinal = plain(emmeans(ordinal, ~ a)),
  holed = plain(emmeans(holed, ~ a)),
  holed_terms = as.list(joint_tests(holed)),
  terms = c(list(term = rownames(anova(centred))), as.list(anova(centred)))
), "emmeans.json", digits = 8, na = "null")
