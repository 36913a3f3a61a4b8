# Writes reml.json. Run from this directory: Rscript reml.R
suppressMessages({ library(lmerTest); library(pbkrtest); library(nlme) })

set.seed(3)
pupils <- sample(1:6, 24, replace = TRUE)
frame <- data.frame(room = rep(1:24, pupils))
frame$school <- (frame$room - 1) %/% 3
frame$arm <- frame$school %% 2
frame$size <- round(rnorm(24), 2)[frame$room]
frame$x <- round(rnorm(nrow(frame)), 2)
frame$flat <- round(frame$x + rnorm(nrow(frame)), 2)
frame$flat <- round(frame$flat - 0.7 * ave(frame$flat - frame$x, frame$room), 2)
frame$y <- with(frame, round(
  x + rnorm(8)[school + 1] + rnorm(24)[room] + x * rnorm(24, 0, 0.8)[room] + rnorm(length(x), 0, 0.6), 2))
frame$singular <- round(frame$flat + (1 + frame$x) * rnorm(24)[frame$room], 2)

control <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10))
record <- function(formula) {
  fit <- lmer(as.formula(formula), frame, control = control)
  ml <- lmer(as.formula(formula), frame, REML = FALSE, control = control)
  slopes <- diag(length(fixef(fit)))[-1, ]
  tests <- function(ddf) list(
    se = coef(summary(fit, ddf = ddf))[, 2], df = coef(summary(fit, ddf = ddf))[, 3],
    joint = unlist(contest(fit, slopes, ddf = ddf)[c("F value", "DenDF")]))
  list(llf = c(logLik(ml)), llf_restricted = c(logLik(fit)), fixed = fixef(fit), sigma = sigma(fit),
       singular = isSingular(fit), ml_df = coef(summary(ml))[, 3],
       satterthwaite = tests("Satterthwaite"), `kenward-roger` = tests("Kenward-Roger"))
}
formulas <- c(
  "y ~ arm + size + x + (1 | room)", "y ~ arm + size + x + (x | room)",
  "y ~ arm + size + x + (1 | school) + (x | room)", "y ~ arm + size + x + (x || room)",
  "flat ~ arm + size + x + (1 | room)", "singular ~ arm + size + x + (x | room)")
nested <- lme(y ~ arm + size + x + arm:size, frame, ~ 1 | school / room)
report <- list(
  versions = sapply(c("lmerTest", "pbkrtest", "nlme"), function(p) format(packageVersion(p)), simplify = FALSE),
  frame = frame, fits = sapply(formulas, record, simplify = FALSE), nlme = as.list(nested$fixDF$X))
writeLines(jsonlite::toJSON(report, auto_unbox = TRUE, digits = 9, dataframe = "columns"), "reml.json")
