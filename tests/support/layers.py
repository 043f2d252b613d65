"""The texts and models on which word vectors, the logit lens and limited contexts are checked."""

from tests.support.checkpoints import CAUSAL_KINDS, KINDS

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
MODELS = [*KINDS, *CAUSAL_KINDS, GPT2, BERT]
# `hummingbird` has several tokens in every model. The long text is longer than `WINDOW`, and for a
# small masked checkpoint longer than it takes.
SHORT = "the hummingbird saw a dog with her keys"
LONG = " ".join(["she opened the door and the cat ran in"] * 8) + " hummingbird"
WINDOW, STRIDE = 16, 6
LONG_WORDS = [15, 40, 72]  # The words of the long text that are stored.
N_CONTEXT_WORDS = 2
STORED_COLUMNS = [0, 5, -1]  # Of each vector.
