"""The architectures that are exported directly, by the `model_type` of their config."""

from fastcloze.models.architectures.base import Direct
from fastcloze.models.architectures.bert import Bert, DistilBert, Roberta
from fastcloze.models.architectures.gpt import Gpt2, GptNeo, GptNeoX, Opt
from fastcloze.models.architectures.llama import (
    Gemma2,
    Gemma3,
    Granite,
    Llama,
    Mistral,
    Olmo2,
    Olmo3,
    Qwen2,
    Qwen3,
    SmolLM3,
)
from fastcloze.models.architectures.modernbert import ModernBert

ARCHITECTURES: dict[str, type[Direct]] = {
    "bert": Bert,
    "camembert": Roberta,
    "distilbert": DistilBert,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gpt2": Gpt2,
    "gpt_neo": GptNeo,
    "gpt_neox": GptNeoX,
    "granite": Granite,
    "llama": Llama,
    "mistral": Mistral,
    "modernbert": ModernBert,
    "olmo2": Olmo2,
    "olmo3": Olmo3,
    "opt": Opt,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "roberta": Roberta,
    "smollm3": SmolLM3,
    "xlm-roberta": Roberta,
}
CAUSAL_TYPES = [kind for kind, known in ARCHITECTURES.items() if known.objective == "causal"]
