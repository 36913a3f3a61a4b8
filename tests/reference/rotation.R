# Writes rotation.json: Rscript tests/reference/rotation.R, from the top of the repository.
# Data: Harman's 24 psychological tests (datasets).
suppressMessages({library(GPArotation); library(jsonlite)})
set.seed(1)

A <- unclass(factanal(covmat = Harman74.cor, factors = 4, rotation = "none")$loadings)
dimnames(A) <- NULL
pattern <- matrix(0, 24, 4)
pattern[cbind(1:19, rep(1:4, c(4, 5, 4, 6)))] <- 0.6
partial <- ifelse(pattern == 0, 0, NA)
partial[20:24, ] <- NA

solution <- function(method, options, L) {
  L <- unclass(L)
  M <- qr.solve(A, L)
  list(method = method, options = options, loadings = L, corr = solve(crossprod(M)))
}
gpa <- function(method, options, f, ...) {
  fit <- f(A, ..., normalize = options$normalize, randomStarts = 50, eps = 1e-7, maxit = 20000)
  stopifnot(fit$convergence)
  solution(method, options, fit$loadings)
}
plain <- list(normalize = FALSE)
kaiser <- list(normalize = TRUE)
tight <- varimax(A, eps = 1e-15)$loadings
arrays <- list(
  solution("varimax", kaiser, tight),
  # promax() calls varimax() with a loose tolerance, so it is handed the converged solution.
  solution("promax", kaiser, promax(tight)$loadings),
  solution("promax", c(kaiser, power = 2), promax(tight, m = 2)$loadings),
  gpa("varimax", plain, Varimax),
  gpa("quartimax", plain, quartimax),
  gpa("quartimax", kaiser, quartimax),
  gpa("equamax", plain, cfT, kappa = 4 / 48),
  gpa("equamax", kaiser, cfT, kappa = 4 / 48),
  gpa("oblimin", plain, oblimin),
  gpa("oblimin", kaiser, oblimin),
  gpa("oblimin", c(plain, gamma = -0.5), oblimin, gam = -0.5),
  gpa("geomin", plain, geominQ),
  gpa("geomin", c(kaiser, epsilon = 0.05), geominQ, delta = 0.05),
  gpa("geomin", c(plain, oblique = FALSE), geominT),
  gpa("target", c(plain, list(target = pattern)), targetT, Target = pattern),
  gpa("target", c(plain, list(target = partial)), targetT, Target = partial),
  gpa("target", c(plain, list(target = partial, oblique = TRUE)), targetQ, Target = partial)
)

versions <- list(R = R.version.string, GPArotation = format(packageVersion("GPArotation")))
write_json(list(versions = versions, unrotated = A, arrays = arrays),
           "tests/reference/rotation.json", digits = 8, auto_unbox = TRUE, na = "null")
