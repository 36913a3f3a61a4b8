# The R peers, started by run.py: Rscript peers.R FOLDER PEER [OPTION]. Prints one line of JSON.
# Each peer returns a function to time, from the frame to standard errors, and one for estimates.

arguments <- commandArgs(trailingOnly = TRUE)
model <- jsonlite::fromJSON(file.path(arguments[1], "model.json"), simplifyMatrix = FALSE)
frame <- read.csv(file.path(arguments[1], "data.csv"))
groups <- names(model$slopes)
frame[groups] <- lapply(frame[groups], factor)

plain <- function(matrix) array(matrix, dim(matrix))

peers <- list(
  lme4 = function(points) list(
    package = "lme4",
    fit = function() {
      formula <- as.formula(model$formula)
      found <- if (model$family == "gaussian") lmer(formula, frame, REML = !is.null(model$ddf))
               else glmer(formula, frame, model$family, nAGQ = as.integer(points))
      vcov(found)
      found
    },
    estimates = function(found) list(
      fixed = fixef(found), covariances = lapply(VarCorr(found), plain), sigma = sigma(found))),

  lmerTest = function() list(
    package = "lmerTest",
    fit = function() {
      found <- lmer(as.formula(model$formula), frame)
      summary(found, ddf = if (model$ddf == "kenward-roger") "Kenward-Roger" else "Satterthwaite")
      found
    },
    estimates = peers$lme4(1)$estimates),

  mmrm = function() list(
    package = "mmrm",
    fit = function() {
      found <- mmrm(as.formula(paste(model$formula, "+ us(visit | id)")),
                    transform(frame, id = factor(id), visit = factor(visit)))
      summary(found)
      found
    },
    estimates = function(found) list(cov = plain(VarCorr(found)))),

  clmm = function(points) list(
    package = "ordinal",
    fit = function() clmm(as.formula(model$formula), data = transform(frame, y = ordered(y)),
                          nAGQ = as.integer(points), Hess = TRUE),
    estimates = function(found) list(
      fixed = found$beta, cuts = found$alpha, covariances = lapply(VarCorr(found), plain))),

  glmmTMB = function() {
    long <- stack(frame)
    long$subject <- factor(seq_len(nrow(frame)))
    long$failures <- model$trials - long$values
    random <- if (is.null(model$factors)) "us(0 + ind | subject)" else
      paste0("rr(0 + ind | subject, d = ", model$factors, ") + diag(0 + ind | subject)")
    list(
      package = "glmmTMB",
      fit = function() glmmTMB(as.formula(paste("cbind(values, failures) ~ 0 + ind +", random)),
                               data = long, family = binomial),
      estimates = function(found) {
        blocks <- lapply(VarCorr(found)$cond, plain)
        intercepts <- fixef(found)$cond
        if (is.null(model$factors)) return(list(intercepts = intercepts, cov = blocks[[1]]))
        spectrum <- eigen(blocks[[1]], symmetric = TRUE)
        kept <- seq_len(model$factors)
        list(intercepts = intercepts, unique = sqrt(diag(blocks[[2]])),
             loadings = spectrum$vectors[, kept] %*% diag(sqrt(spectrum$values[kept])))
      })
  },

  inflated = function() list(
    package = "glmmTMB",
    fit = function() glmmTMB(as.formula(model$formula), frame, nbinom2,
                             ziformula = reformulate(model$options$inflation)),
    estimates = function(found) list(
      fixed = fixef(found)$cond, inflation = fixef(found)$zi, alpha = 1 / sigma(found),
      covariances = lapply(VarCorr(found)$cond, plain))),

  rmirt = function(method) list(
    package = "mirt",
    fit = function() {
      set.seed(1)
      if (method != "bfactor") return(mirt(frame, model$factors, method = method, SE = TRUE, verbose = FALSE))
      specific <- model$factors[-1]
      bfactor(frame, rep(seq_along(specific), lengths(specific)), SE = TRUE, verbose = FALSE)
    },
    estimates = function(found) {
      table <- coef(found, simplify = TRUE, rotate = "none")$items
      list(loadings = table[, startsWith(colnames(table), "a")], intercepts = table[, "d"])
    }),

  lavaan = function() list(
    package = "lavaan",
    fit = function() {
      indicators <- sapply(model$factors, function(own) paste(names(frame)[own + 1], collapse = " + "))
      cfa(paste0("F", seq_along(indicators), " =~ ", indicators, collapse = "\n"), frame,
          std.lv = TRUE, meanstructure = TRUE, information = "observed", test = "none",
          missing = if (anyNA(frame)) "ml" else "listwise")
    },
    estimates = function(found) with(lavInspect(found, "est"), list(
      loadings = plain(lambda), intercepts = c(nu), corr = plain(psi), sigma = sqrt(diag(theta))))),

  lavaan_groups = function() list(
    package = "lavaan",
    fit = function() {
      indicators <- sapply(model$factors, function(own) paste(names(frame)[unlist(own) + 1], collapse = " + "))
      cfa(paste0("F", seq_along(indicators), " =~ ", indicators, collapse = "\n"), frame,
          group = "country", group.equal = c("loadings", "intercepts"), std.lv = TRUE, test = "none")
    },
    estimates = function(found) unname(lapply(lavInspect(found, "est"), function(own) with(own, list(
      loadings = plain(lambda), intercepts = c(nu), means = c(alpha), cov = plain(psi),
      sigma = sqrt(diag(theta))))))),

  multipleGroup = function() list(
    package = "mirt",
    fit = function() multipleGroup(
      frame[seq_len(model$count)], 1, factor(frame$country), SE = TRUE, verbose = FALSE,
      invariance = c("slopes", "intercepts", "free_means", "free_var")),
    estimates = function(found) unname(lapply(coef(found, simplify = TRUE), function(own) list(
      loadings = own$items[, 1], intercepts = plain(own$items[, -1]), means = own$means,
      cov = plain(own$cov))))),

  # Minozzo and Ferrari's method: Gibbs draws, then a logistic regression for each item.
  jags = function() list(package = "rjags", estimates = identity, fit = function() {
    answers <- as.matrix(frame)
    subjects <- nrow(answers)
    logits <- qlogis((answers + 0.5) / (model$trials + 1))
    components <- prcomp(logits, rank. = model$factors)
    now <- list(intercepts = components$center, unique = rep(0.6, model$count),
                loadings = 0.8 * sweep(components$rotation, 2, head(components$sdev, model$factors), "*"))
    program <- "model {
      for (s in 1:subjects) {
        for (f in 1:factors) { common[s, f] ~ dnorm(0, 1) }
        for (i in 1:items) {
          own[s, i] ~ dnorm(0, pow(unique[i], -2))
          logit(p[s, i]) <- intercepts[i] + inprod(loadings[i, ], common[s, ]) + own[s, i]
          answers[s, i] ~ dbin(p[s, i], trials)
        }
      }
    }"
    sizes <- list(subjects = subjects, items = model$count, factors = model$factors, trials = model$trials)
    last <- list(common = matrix(0, subjects, model$factors), own = 0 * answers)
    count <- model$mcem$draws
    for (iteration in seq_len(model$mcem$iterations)) {
      sampler <- jags.model(textConnection(program), c(now, sizes, list(answers = answers)),
                            last, n.adapt = 20, quiet = TRUE)
      draws <- jags.samples(sampler, names(last), count, progress.bar = "none")
      last <- lapply(draws, function(all) all[, , count, 1])
      stacked <- lapply(draws, function(all) apply(all[, , , 1], 2, c))
      for (i in seq_len(model$count)) {
        regression <- glm.fit(cbind(1, stacked$common), rep(answers[, i] / model$trials, count),
                              weights = rep(model$trials, subjects * count), offset = stacked$own[, i],
                              start = c(now$intercepts[i], now$loadings[i, ]), family = binomial())
        now$intercepts[i] <- regression$coefficients[1]
        now$loadings[i, ] <- regression$coefficients[-1]
      }
      now$unique <- sqrt(colMeans(stacked$own^2))
    }
    now
  })
)

peer <- do.call(peers[[arguments[2]]], as.list(arguments[-(1:2)]))
suppressMessages(library(peer$package, character.only = TRUE))
seconds <- c()
while (length(seconds) < model$repeats && sum(seconds) < model$patience) {
  seconds <- c(seconds, system.time(found <- peer$fit())[["elapsed"]])
}
report <- list(seconds = median(seconds), version = format(packageVersion(peer$package)),
               estimates = peer$estimates(found))
cat(jsonlite::toJSON(report, auto_unbox = TRUE, digits = NA), "\n")
