"""A random model of 37,000 parameters, which a trainer steps in no time."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.models import add_tokens, byte_level_tokenizer, write_model

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tiny_model(folder):
    """Its tokens are bytes. Its large weights give peaked distributions, on which a wrong logprob shows."""
    folder.mkdir()
    tokenizer = byte_level_tokenizer({bytes([byte]): byte for byte in range(256)}, [], r"\s+")
    add_tokens(tokenizer, ["<|im_start|>", "<|im_end|>", "<|endoftext|>"])
    (folder / "template").write_text(CHATML)
    write_model(folder, tokenizer, folder / "template", eos_token="<|im_end|>", pad_token="<|endoftext|>")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=259, eos_token_id=257, pad_token_id=258, initializer_range=0.3, **sizes)
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder
