# Does surprisal predict reading times? This follows Pimentel and Meister (2024).
#
#     Rscript examples/reading_times.R reading_times.tsv [MODEL]
#
# The table has a row for each word, in order, with text_id, word, time, word_len and freq.
# It needs the arrow package, and fastcloze on the PATH.

arguments <- commandArgs(trailingOnly = TRUE)
if (length(arguments) == 0) stop("Give a table of reading times.", call. = FALSE)
model <- if (length(arguments) > 1) arguments[2] else "openai-community/gpt2"

out <- tempfile(fileext = ".parquet")
status <- system2("fastcloze", c(
  "words", shQuote(arguments[1]), "--text-column word --by text_id --model", shQuote(model),
  "--correct-boundaries --surprisal-only --out", shQuote(out)
))
if (status != 0) stop("fastcloze failed. Its message is above.", call. = FALSE)
words <- as.data.frame(arrow::read_parquet(out))
words$surprisal <- words$corrected_surprisal_bits

# A word slows the reader down for a few words more, so each predictor is also taken from the
# three words before, within the same text.
lagged <- function(x, n) ave(x, words$text_id, FUN = function(own) c(rep(NA, n), own)[seq_along(own)])
rows <- data.frame(time = words$time)
for (n in 0:3) {
  for (name in c("word_len", "freq", "surprisal")) rows[[paste0(name, n)]] <- lagged(words[[name]], n)
}
rows <- na.omit(rows)
baseline <- sprintf("word_len%d * freq%d", 0:3, 0:3)

# Each word's log-likelihood comes from a regression that was fitted on the other nine folds.
set.seed(0)
fold <- sample(rep_len(1:10, nrow(rows)))
held_out <- function(terms) {
  unlist(lapply(1:10, function(k) {
    fit <- lm(reformulate(terms, "time"), rows[fold != k, ])
    test <- rows[fold == k, ]
    dnorm(test$time, predict(fit, test), sigma(fit), log = TRUE)
  }))
}
gain <- held_out(c(baseline, paste0("surprisal", 0:3))) - held_out(baseline)
cat(sprintf("Surprisal adds %.4f nat a word to the held-out log-likelihood of %d words.\n",
            mean(gain), nrow(rows)))
