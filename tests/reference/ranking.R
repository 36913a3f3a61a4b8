# Rankings of unequal sets, some only in part, as Cox models with the unranked censored.
# Run from the repository's root: Rscript tests/reference/ranking.R > tests/reference/ranking.json
library(survival)
set.seed(1)
sizes <- sample(2:6, 40, replace = TRUE)
d <- data.frame(set = rep(seq_along(sizes), sizes))
d$x <- round(rnorm(nrow(d)), 2)
d$z <- rbinom(nrow(d), 1, 0.5)
d$place <- ave(log(rexp(nrow(d))) - d$x + d$z / 2, d$set, FUN = rank)
d$place[d$place > 1 + d$set %% 5] <- 0
fit <- coxph(
  Surv(ifelse(place > 0, place, 99), place > 0) ~ x + z + strata(set), d,
  cluster = set, control = coxph.control(eps = 1e-11)
)
cat(jsonlite::toJSON(list(
  survival = as.character(packageVersion("survival")), data = as.list(d),
  llf = fit$loglik[2], params = unname(coef(fit)),
  bse = sqrt(diag(fit$naive.var)), robust = sqrt(diag(fit$var))
), digits = 10, auto_unbox = TRUE), "\n", sep = "")
