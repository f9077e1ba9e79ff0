# Times the compiled routines of R's mhsmm, without the R code around them. Prints: E-step s, Viterbi s, log-likelihood.
suppressMessages(library(mhsmm))
source <- file(commandArgs(TRUE)[1], "rb")
take <- function(n) readBin(source, "double", n)
size <- take(4); B <- size[1]; N <- size[2]; K <- size[3]; D <- size[4]
initial <- take(K); moves <- take(K * K); ending <- take(K * D); lasting <- take(K * D)
mean <- take(K); y <- take(B * N)
density <- function(y) vapply(mean, function(m) dnorm(y, m), y)
floored <- function(p) pmax(log(p), -1e300)
typical <- function(run) median(replicate(3, system.time(run())[["elapsed"]]))

expect <- function() .C(
  "backward", moves, initial, as.double(density(y)), ending, lasting, rep(as.integer(N), B), as.integer(K),
  rep(as.integer(D), K), double(B * N * K), norm = double(B * N), double(D * K), double(B * N * K),
  double(B * N * K), double(B * N * K), as.integer(B), as.integer(B * N), double(B * N * K), PACKAGE = "mhsmm"
)
decode <- function() for (b in seq_len(B)) .C(
  "viterbi", floored(moves), floored(initial), floored(density(y[(b - 1) * N + seq_len(N)])), floored(ending),
  floored(lasting), as.integer(N), as.integer(K), rep(as.integer(D), K), double(N * K), integer(N),
  integer(N * K), integer(N * K), PACKAGE = "mhsmm"
)
cat(typical(expect), typical(decode), sprintf("%.6f", sum(log(expect()$norm))))
