"""A tiny chat model that reads one character a token, and conversations for it to learn."""

import json
import random

import tiny_models
import tokenizers
from transformers import PreTrainedTokenizerFast

from moe_gg.cli import main

_PROMPT = "{% if add_generation_prompt %}<a>{% endif %}"
TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}</s>{% endfor %}" + _PROMPT
MARKED = (
    "{% for m in messages %}<{{ m.role[0] }}>{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}</s>{% endgeneration %}"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
) + _PROMPT


def tokenizer(template=TEMPLATE):
    vocabulary = {"</s>" if code == 2 else chr(code): code for code in range(tiny_models.VOCAB)}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    characters.decoder = tokenizers.decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=characters, eos_token="</s>", pad_token="\0", chat_template=template
    )


def turn(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def conversations(count, seed=0):
    draw = random.Random(seed)
    words = ([draw.choice(["a", "bb", "cdefg"]) for _ in range(draw.randint(1, 2))] for _ in range(count))
    return [{"messages": [m for word in each for m in turn(f"say {word}", word.upper())]} for each in words]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def save(folder, family="qwen3_moe", **overrides):
    """Writes the model and its data, and returns the arguments that name them."""
    tiny_models.build(family, **overrides).save_pretrained(folder / "model")
    tokenizer().save_pretrained(folder / "model")
    data = write_lines(folder / "chat.jsonl", conversations(16))
    return [
        str(folder / "model"),
        "--data",
        str(data),
        *"--length 64 --learning-rate 1e-2 --device cpu".split(),
    ]


def finetune(out, *arguments):
    assert main(["finetune", *map(str, arguments), "--out", str(out)]) == 0
    return json.loads((out / "results.json").read_text())
