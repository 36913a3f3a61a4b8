# Writes residual.json: Rscript residual.R
suppressMessages({library(mmrm); library(nlme); library(metafor); library(lavaan)})

growth <- as.data.frame(Orthodont)
growth <- transform(growth, visit = factor(age), id = factor(as.character(Subject)),
                    male = as.numeric(Sex == "Male"))
missed <- seq_len(nrow(growth)) %% 7 == 0
seen <- growth[!missed, ]

repeated <- function(structure) {
  formula <- as.formula(sprintf("distance ~ age + male + %s(visit | id)", structure))
  fit <- function(...) mmrm(formula, seen, optimizer = "nlminb", ...)
  plain <- fit()
  adjusted <- fit(method = "Kenward-Roger", vcov = "Kenward-Roger-Linear")
  blank <- transform(growth, distance = ifelse(missed, NA, distance))
  list(restricted = c(logLik(plain)), llf = c(logLik(fit(reml = FALSE))),
       table = unname(coef(summary(plain))[, 1:3]), adjusted = unname(coef(summary(adjusted))[, 2]),
       covariance = unname(VarCorr(plain)),
       forecasts = unname(predict(plain, blank, conditional = TRUE)[missed]))
}
structures <- c("us", "ar1", "ar1h", "cs", "csh", "toep", "toeph")

pixel <- transform(as.data.frame(Pixel), square = day^2)
dogs <- lme(pixel ~ day + square, pixel, random = list(Dog = ~day, Side = ~1),
            correlation = corCAR1(form = ~day | Dog / Side),
            control = lmeControl(msMaxIter = 500, tolerance = 1e-10))

trials <- escalc("RR", tpos, tneg, cpos, cneg, data = dat.bcg)
meta <- rma(yi ~ ablat, vi, data = trials, control = list(REMLf = FALSE, threshold = 1e-10))

items <- cfa("f =~ rating + complaints + privileges + learning + raises; rating ~~ raises",
             attitude / 10, std.lv = TRUE)

jsonlite::write_json(list(
  mmrm = sapply(structures, repeated, simplify = FALSE),
  nlme = list(restricted = c(logLik(dogs)), table = unname(coef(summary(dogs))[, 1:2]),
              rho = c(coef(dogs$modelStruct$corStruct, unconstrained = FALSE)),
              fitted = unname(c(fitted(dogs)))),
  metafor = list(data = trials[c("trial", "yi", "vi", "ablat")], restricted = c(logLik(meta)),
                 table = cbind(meta$b[, 1], meta$se, deparse.level = 0) |> unname(),
                 tau2 = meta$tau2, blup = blup(meta)$pred),
  lavaan = list(llf = c(logLik(items)), cov = coef(items)[["rating~~raises"]],
                srmr = fitMeasures(items, "srmr")[[1]], scores = c(head(lavPredict(items))))
), "residual.json", auto_unbox = TRUE, digits = I(8))
