# Writes validation.json, with every estimate under lvmodels' name and on its scale.
# From the top of the repository, with an empty directory DIR:
#   python tests/validation/samples.py DIR && Rscript tests/reference/validation.R DIR
suppressMessages(for (name in c("lme4", "glmmTMB", "ordinal", "lavaan", "mirt", "jsonlite"))
  library(name, character.only = TRUE))
set.seed(1)
sample_of <- function(name) read.csv(file.path(commandArgs(TRUE), paste0(name, ".csv")))
fits <- list()
keep <- function(case, package, llf, names, estimate, se = NA, ...) {
  stopifnot(length(names) == length(estimate))
  se <- c(se, rep(NA, length(estimate) - length(se)))
  fits[[case]] <<- list(program = paste(package, packageVersion(package)), llf = as.numeric(llf),
                        names = I(names), estimate = I(unname(estimate)), se = I(unname(se)), ...)
}
errors <- function(fit) sqrt(diag(as.matrix(vcov(fit))))

# lme4. lmer's standard errors take the variances as known, so only its estimates are kept.
sleep <- sample_of("sleepstudy")
spread <- function(fit) as.data.frame(VarCorr(fit))$sdcor
fit <- lmer(Reaction ~ Days + (Days | Subject), sleep, REML = FALSE)
keep("slopes", "lme4", logLik(fit),
     c("Intercept", "Days", "sd[Subject:Intercept]", "sd[Subject:Days]",
       "corr[Subject:Intercept,Subject:Days]", "sigma"), c(lme4::fixef(fit), spread(fit)))
fit <- lmer(strength ~ 1 + (1 | batch / cask), sample_of("Pastes"), REML = FALSE)
keep("nested", "lme4", logLik(fit),
     c("Intercept", "sd[batch:cask:Intercept]", "sd[batch:Intercept]", "sigma"),
     c(lme4::fixef(fit), spread(fit)))
tight <- glmerControl(optimizer = "bobyqa", tolPwrss = 1e-12)
fit <- glmer(use == "Y" ~ urban + age + (1 | district), sample_of("Contraception"), binomial,
             nAGQ = 25, control = tight)
rows <- seq(1, 1934, 200)
keep("logit", "lme4", logLik(fit), c("Intercept", "urban[T.Y]", "age", "sd[district:Intercept]"),
     c(lme4::fixef(fit), spread(fit)), errors(fit), modes = lme4::ranef(fit)$district[, 1],
     fitted = unname(fitted(fit)[rows]), linear = unname(predict(fit)[rows]),
     at_zero = unname(predict(fit, re.form = NA, type = "response")[rows]))
epil <- sample_of("epil")
seizures <- c("Intercept", "lbase", "trt[T.progabide]")
fit <- glmer(y ~ lbase + trt + (1 | subject), epil, poisson, nAGQ = 25, control = tight)
# With several points lme4 leaves out the saturated model's log-likelihood.
keep("poisson", "lme4", logLik(fit) + sum(dpois(epil$y, epil$y, TRUE)),
     c(seizures, "sd[subject:Intercept]"), c(lme4::fixef(fit), spread(fit)), errors(fit))

# glmmTMB, which uses Laplace's approximation. `signs` turns its log-scale parameters into ours.
keep_tmb <- function(case, fit, names, signs) {
  raw <- fit$sdr$par.fixed
  estimate <- ifelse(signs == 0, raw, exp(signs * raw))
  keep(case, "glmmTMB", logLik(fit), names, estimate,
       sqrt(diag(fit$sdr$cov.fixed)) * ifelse(signs == 0, 1, estimate))
}
keep_tmb("negbin", glmmTMB(y ~ lbase + trt + (1 | subject), epil, nbinom2),
         c(seizures, "alpha", "sd[subject:Intercept]"), c(0, 0, 0, -1, 1))
keep_tmb("gamma", glmmTMB(Reaction ~ Days + (1 | Subject), sleep, Gamma("log")),
         c("Intercept", "Days", "shape", "sd[Subject:Intercept]"), c(0, 0, 1, 1))
keep_tmb("gaussian scale", glmmTMB(Reaction ~ Days + (1 | Subject), sleep, dispformula = ~Days),
         c("Intercept", "Days", "sigma", "scale[Days]", "sd[Subject:Intercept]"), c(0, 0, 1, 0, 1))

# ordinal
wine <- transform(sample_of("wine"), rating = ordered(rating), judge = factor(judge))
cuts <- sprintf("cut[%d|%d]", 1:4, 2:5)
warm <- "temp[T.warm]"
contact <- "contact[T.yes]"
judge <- "sd[judge:Intercept]"
for (link in c("logit", "probit", "cloglog", "loglog")) {
  fit <- clmm(rating ~ temp + contact + (1 | judge), wine, link = link, nAGQ = 25)
  keep(paste("clmm", link), "ordinal", logLik(fit), c(cuts, warm, contact, judge),
       c(coef(fit), fit$ST$judge), errors(fit)[1:6])
}
for (link in c("cloglog", "loglog")) {
  fit <- clm(rating ~ temp + contact, data = wine, link = link)
  keep(paste("clm", link), "ordinal", logLik(fit), c(cuts, warm, contact), coef(fit), errors(fit))
}
fit <- clmm2(rating ~ temp + contact, scale = ~temp, random = judge, data = wine, nAGQ = 25,
             Hess = TRUE)
keep("ordinal scale", "ordinal", logLik(fit),
     c(cuts, warm, contact, sprintf("scale[%s]", warm), judge),
     c(fit$Alpha, fit$beta, fit$zeta, fit$stDev), errors(fit)[1:7])
fit <- clmm2(rating ~ temp, nominal = ~contact, random = judge, data = wine, nAGQ = 25, Hess = TRUE)
keep("thresholds", "ordinal", logLik(fit), c(cuts, paste0(cuts, ":", contact), warm, judge),
     c(t(fit$Alpha), fit$beta, fit$stDev), errors(fit)[1:9])

# lavaan. Its variances become SDs; of its covariances, only the correlations' estimates are kept.
keep_lavaan <- function(case, fit, inflate = 1) {
  rows <- parameterEstimates(fit)
  rows$std <- standardizedSolution(fit)$est.std
  latent <- lavNames(fit, "lv")
  rows <- rows[rows$se > 0, ]
  second_order <- rows$op == "=~" & rows$rhs %in% latent
  rows[second_order, c("lhs", "op", "rhs")] <-
    data.frame(rows$rhs, "~", rows$lhs)[second_order, ]
  own <- rows$lhs %in% latent
  variance <- rows$op == "~~" & rows$lhs == rows$rhs
  correlation <- rows$op == "~~" & !variance
  pattern <- ifelse(rows$op == "=~", "loading[%s,%s]",
             ifelse(rows$op == "~", ifelse(own, "path[%s,%s]", "%s:%s"),
             ifelse(rows$op == "~1", ifelse(own, "path[%s,Intercept%s]", "%s:Intercept%s"),
             ifelse(correlation, "corr[%s,%s]", ifelse(own, "sd[%s%s]", "sigma[%s%s]")))))
  estimate <- ifelse(variance, sqrt(abs(rows$est)), ifelse(correlation, rows$std, rows$est))
  se <- ifelse(variance, rows$se / (2 * estimate), ifelse(correlation, NA, rows$se))
  keep(case, "lavaan", logLik(fit), sprintf(pattern, rows$lhs, ifelse(variance, "", rows$rhs)),
       estimate, se * sqrt(inflate))
}
observed <- function(model, data, ...)
  sem(model, data, meanstructure = TRUE, information = "observed", ...)
pupils <- sample_of("abilities")
spatial <- "spatial =~ visual + cubes + flags"
verbal <- "verbal =~ paragrap + sentence + wordm"
speed <- "speed =~ addition + counting + straight"
memory <- "memory =~ wordr + numberr + figurer"
keep_lavaan("cfa", observed(c(spatial, verbal, speed), pupils))
keep_lavaan("standardised cfa", observed(c(spatial, verbal), pupils, std.lv = TRUE))
keep_lavaan("missing", observed(c("spatial =~ visual + patchy + flags", verbal), pupils,
                                missing = "ml"))
keep_lavaan("mimic", observed(
  c(spatial, verbal, "spatial ~ male + age", "verbal ~ spatial + age"), pupils))
keep_lavaan("second order", observed(
  c(spatial, verbal, speed, memory, "general =~ spatial + verbal + speed + memory"), pupils))
keep_lavaan("bifactor", observed(c(
  "general =~ visual + cubes + flags + addition + counting + straight + wordr + numberr + figurer",
  speed, memory), pupils, std.lv = TRUE, orthogonal = TRUE))
keep_lavaan("growth", growth(c(
  "level =~ 1 * age8 + 1 * age10 + 1 * age12 + 1 * age14",
  "slope =~ 0 * age8 + 1 * age10 + 2 * age12 + 3 * age14", "level + slope ~ male"),
  sample_of("jaws"), information = "observed"))
tests <- "aritPRET + aritPOST + langPRET + langPOST"
keep_lavaan("two levels", observed(c(
  "level: 1", paste("within =~", tests), "level: 2", paste("between =~", tests),
  sprintf("%1$s ~~ 0 * %1$s", strsplit(tests, " + ", TRUE)[[1]])),
  sample_of("schools"), cluster = "school"))
# lavaan's sandwich has the factor G / (G - 1) only when clusters are named.
keep_lavaan("sandwich", observed(c(spatial, verbal), pupils, estimator = "MLR"), 301 / 300)
keep_lavaan("clustered", observed(c(spatial, verbal), pupils, cluster = "room"))
keep_lavaan("weighted", observed(c(spatial, verbal), pupils, sampling.weights = "weight"), 301 / 300)

# mirt. Its intercept d is that of P(y > k), so an ordinal item's cut is -d.
keep_mirt <- function(case, fit, factors, others = character(), ...) {
  tables <- coef(fit, printSE = TRUE)
  rows <- do.call(rbind, lapply(extract.mirt(fit, "itemnames"), function(item) {
    free <- tables[[item]][, !is.na(tables[[item]]["SE", ]), drop = FALSE]
    number <- suppressWarnings(as.integer(substring(colnames(free), 2)))
    slope <- startsWith(colnames(free), "a")
    cut <- !slope & !is.na(number)
    data.frame(name = ifelse(slope, sprintf("loading[%s,%s]", factors[number], item),
                      ifelse(cut, sprintf("cut[%s,%d|%d]", item, number, number + 1),
                             paste0(item, ":Intercept"))),
               estimate = ifelse(cut, -1, 1) * free["par", ], se = free["SE", ])
  }))
  keep(case, "mirt", logLik(fit), c(rows$name, names(others)),
       c(rows$estimate, as.numeric(others)), rows$se, ...)
}
precise <- function(fit, ...)
  fit(..., SE = TRUE, TOL = 1e-7, verbose = FALSE, technical = list(NCYCLES = 20000))
lsat <- sample_of("lsat6")[paste0("Q", 1:5)]
fit <- precise(mirt, lsat, 1, "2PL")
keep_mirt("2pl", fit, "F1", scores = unname(fscores(fit, full.scores.SE = TRUE)[seq(1, 1000, 100), ]),
          difficulty = unname(coef(fit, IRTpars = TRUE, simplify = TRUE)$items[, "b"]))
fit <- precise(mirt, lsat, 1, "Rasch")
keep_mirt("rasch", fit, "F1", c("sd[F1]" = sqrt(coef(fit)$GroupPars[1, 2])))
answers <- sample_of("personality")
high <- function(...) answers[paste0("high_", c(...))]
keep_mirt("graded", precise(mirt, answers[paste0("N", 1:5)], 1, "graded", quadpts = 121), "F1")
keep_mirt("mixed items", precise(mirt, cbind(answers[c("N1", "N2")], high("N3", "N4", "N5")), 1,
                                 rep(c("graded", "2PL"), 2:3), quadpts = 121), "F1")
fit <- precise(mirt, high(paste0("N", 1:5)), 1, "2PL", covdata = answers["female"], formula = ~female)
keep_mirt("latent regression", fit, "F1", c("path[F1,female]" = fit@Model$lrPars@beta[2]))
fits[["latent regression"]]$se[] <- NA  # mirt's Oakes errors take the regression as known
fit <- precise(bfactor, high(paste0("N", 1:5), "C1", "C2", "C3"), c(rep(NA, 5), 1, 1, 1), quadpts = 61)
keep_mirt("binary bifactor", fit, c("general", "careful"))
fit <- mdirt(high(paste0("N", 1:5)), 2, TOL = 1e-8, verbose = FALSE)
shares <- summary(fit, digits = 8)$Class.Probability$prob
log_odds <- coef(fit, simplify = TRUE)$items[, order(-shares)]
keep("classes", "mirt", extract.mirt(fit, "logLik"),
     c(sprintf("class[%d]:%s:Intercept", col(log_odds), rownames(log_odds)), "member[2]:Intercept"),
     c(log_odds, log(min(shares) / max(shares))))

lines <- sprintf('"%s": %s', names(fits),
                 sapply(fits, toJSON, digits = I(9), auto_unbox = TRUE, na = "null"))
writeLines(c("{", paste0("  ", lines, collapse = ",\n"), "}"), "tests/reference/validation.json")
