# Rscript run.R folder peer n g probability steps seed...
# Appends a line to folder/results for each seed: CPU seconds, then the inclusion probabilities.
arguments <- commandArgs(trailingOnly = TRUE)
folder <- arguments[1]
peer <- arguments[2]
numbers <- as.numeric(arguments[-(1:2)])
n <- numbers[1]
g <- numbers[2]
probability <- numbers[3]
steps <- numbers[4]
read <- function(name) readBin(file.path(folder, name), "double", file.size(file.path(folder, name)) / 8)
X <- matrix(read("X"), n, byrow = TRUE)
y <- drop(matrix(read("y"), n, byrow = TRUE))  # Two columns are successes and failures.
p <- ncol(X)
burn <- if (peer == "BMS enumeration") 0 else steps %/% 20

with_bms <- function(method) function(seed) {
  fit <- BMS::bms(cbind(y, X), burn = burn, iter = steps, nmodel = 0, mcmc = method, g = g,
                  mprior = "fixed", mprior.size = probability * p, user.int = FALSE,
                  start.value = 0, g.stats = FALSE)
  coef(fit, order.by.pip = FALSE)[, "PIP"]
}
peers <- list(
  "BMS enumeration" = with_bms("enumerate"),
  "BAS enumeration" = function(seed) {
    fit <- BAS::bas.lm(y ~ X, prior = "g-prior", alpha = g, modelprior = BAS::Bernoulli(probability),
                       method = "deterministic", n.models = 2^p)
    fit$probne0[-1]
  },
  "BMS" = with_bms("rev.jump"),
  "BoomSpikeSlab" = function(seed) {
    prior <- BoomSpikeSlab::SpikeSlabPrior(
      X, y, prior.df = 2, sdy = 1e-6, mean.y = 0, prior.information.weight = n / g,
      diagonal.shrinkage = 0, optional.coefficient.estimate = rep(0, p),
      prior.inclusion.probabilities = rep(probability, p))
    fit <- BoomSpikeSlab::lm.spike(y ~ X - 1, niter = steps, prior = prior, ping = 0, seed = seed)
    colMeans(fit$beta[-(1:burn), ] != 0)
  },
  "BoomSpikeSlab logistic" = function(seed) {
    prior <- BoomSpikeSlab::LogitZellnerPrior(
      cbind(1, X), prior.success.probability = 0.5,
      prior.inclusion.probabilities = c(1, rep(probability, p)))
    prior$mu <- rep(0, p + 1)
    prior$siginv <- diag(c(1 / 25, rep(1, p)))
    # Only the data-augmentation sampler changes the model.
    fit <- BoomSpikeSlab::logit.spike(y ~ X, niter = steps, prior = prior, ping = 0, seed = seed,
                                      sampler.weights = c(DA = 1, RWM = 0, TIM = 0))
    colMeans(fit$beta[-(1:burn), -1] != 0)
  },
  "BoomSpikeSlab poisson" = function(seed) {
    prior <- BoomSpikeSlab::PoissonZellnerPrior(
      cbind(1, X), y, prior.inclusion.probabilities = c(1, rep(probability, p)))
    prior$mu <- rep(0, p + 1)
    prior$siginv <- diag(c(1 / 25, rep(1, p)))
    fit <- BoomSpikeSlab::poisson.spike(y ~ X, niter = steps, prior = prior, ping = 0, seed = seed)
    colMeans(fit$beta[-(1:burn), -1] != 0)
  }
)

suppressMessages(library(strsplit(peer, " ")[[1]][1], character.only = TRUE))
for (seed in numbers[-(1:4)]) {
  set.seed(seed)
  seconds <- system.time(inclusion <- peers[[peer]](seed))
  cat(seconds[1] + seconds[2], inclusion, "\n", file = file.path(folder, "results"), append = TRUE)
}
