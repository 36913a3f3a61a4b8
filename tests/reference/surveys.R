# Standard errors and scaled tests from survey and lavaan, on data that come with them.
# Run from the repository's root: Rscript tests/reference/surveys.R
suppressMessages({library(survey); library(lavaan)})

# Holzinger and Swineford's pupils (see lavaan_fit.R), given an invented design.
pupils <- HolzingerSwineford1939[c(paste0("x", 1:9), "sex", "ageyr")]
place <- rank(pupils$x4, ties.method = "first") - 1
pupils <- transform(
  pupils, age = ageyr, room = place %/% 5, stratum = (place %/% 5) %% 4, psu = place %/% 20,
  weight = 10 * (1 + (0:300) %% 4), high = as.numeric(x5 > 4.5)
)
pupils$population <- 20 + 10 * pupils$stratum
gaps <- pupils
for (item in 1:9) gaps[seq(item, 301, by = item + 3), item] <- NA

design <- svydesign(~psu, strata = ~stratum, fpc = ~population, weights = ~weight, data = pupils,
                    nest = TRUE)
exact <- glm.control(1e-12)
logit <- function(formula, design) svyglm(formula, design, family = quasibinomial, control = exact)
large <- logit(high ~ x1 + x7 + x9 + sex, design)
domain <- logit(high ~ x1, subset(design, x4 > 2.7))
ratio <- anova(large, logit(high ~ x1, design))

model <- "visual =~ x1 + x2 + x3; textual =~ x4 + x5 + x6; speed =~ x7 + x8 + x9"
mimic <- paste(model, "; visual + textual + speed ~ sex + age")
robust <- function(...) cfa(..., meanstructure = TRUE, estimator = "MLR")
indices <- function(fit) fitMeasures(fit, c("chisq.scaled", "rmsea.robust", "cfi.robust", "tli.robust"))
cases <- list(
  errors = c(SE(large), degf(design)),
  domain = c(SE(domain), degf(domain$survey.design)),
  ratio = ratio$chisq / mean(ratio$lambda),
  clustered = indices(robust(model, pupils, cluster = "room")),
  weighted = indices(robust(model, pupils, sampling.weights = "weight")),
  mimic_gaps = indices(robust(mimic, gaps, missing = "ml", cluster = "room"))[1]
)
text <- sapply(cases, function(x) paste(signif(x, 8), collapse = ", "))
writeLines(c(
  "{",
  sprintf('"%s": [%s],', names(cases), text),
  sprintf('"version": "survey %s, lavaan %s"', packageVersion("survey"), packageVersion("lavaan")),
  "}"
), "tests/reference/surveys.json")
