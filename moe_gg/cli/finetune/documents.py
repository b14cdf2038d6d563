"""Turn examples into tokens with labels, hold some out, and say what was truncated or dropped.

`SFTTrainer` prepares its data only once it has a model, names no row, and finds the answers only in chat
templates that TRL knows or that mark them. So it gets the documents ready-made.
"""

import contextlib
import json
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import date
from itertools import compress

import jinja2
import numpy as np
from datasets import Dataset
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase
from trl import chat_template_utils as templates
from trl.data_utils import common_prefix_length

from moe_gg.cli.finetune.examples import Example, Message
from moe_gg.cli.train import ranks

IGNORED = -100
Document = np.ndarray  # [2, length]: the tokens, and their labels
_MOST_HELD_OUT = 200
_MOST_UNMATCHED = 16  # tokens at a prompt's end, such as an opening <think>, that its answer may replace
_NAMES_SHOWN = 3
_TODAY = re.compile(r"""strftime_now\((["'])(?P<format>.*?)\1\)""")


def _marked_template(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Returns a version of the chat template that marks the answers, if it teaches each of them rightly.

    GPT-OSS's does not: it ends all answers but the last with a token at which generation goes on.
    """
    template = templates.get_training_chat_template(tokenizer, require_prefix_preservation=False)
    if not template and not templates.is_chat_template_stop_token_trained(tokenizer):
        return None
    template = template or tokenizer.get_chat_template()

    def learned(turns: int) -> list[int]:
        messages = [{"role": role, "content": "a"} for role in ("user", "assistant") * turns]
        ids = tokenizer.apply_chat_template(
            messages, chat_template=template, return_assistant_tokens_mask=True
        )
        return [*compress(ids["input_ids"], ids["assistant_masks"])]

    return template if learned(2) == 2 * learned(1) else None


class Encoder:
    """Makes documents of at most `length` tokens.

    A template that prints the date gets `today`, so that a run resumed on a later day has the same data.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, length: int, today: date) -> None:
        self.tokenizer, self.length, self.today = tokenizer, length, today
        self.marked: str | None = None
        self.end_of_turn: int | None = None  # the token with which the template ends an answer
        self.end: list[int] = []  # what to add to an answer, if the template has no such token
        with contextlib.suppress(ValueError, jinja2.TemplateError):  # There may be no template, or no marks.
            self.end_of_turn = templates.get_chat_template_end_of_turn_token_id(tokenizer)
            if self.end_of_turn is None and tokenizer.eos_token:
                self.end = [tokenizer.eos_token_id]
            self.marked = _marked_template(tokenizer)

    def _chat(self, example: Example, messages: list[Message], **options: object) -> dict[str, list[int]]:
        tools = example.template_options.get("tools")
        template = self.tokenizer.get_chat_template(options.get("chat_template"), tools)
        if "tool_calls" not in template and any("tool_calls" in each for each in messages):
            raise ValueError("it has no form for tool calls, and would leave them out")
        dated = _TODAY.sub(lambda call: json.dumps(self.today.strftime(call["format"])), template)
        options |= {"chat_template": dated, "tokenizer_kwargs": {"verbose": False}}
        return self.tokenizer.apply_chat_template(messages, **example.template_options | options)

    def _plain(self, text: str, end: bool) -> list[int]:
        eos, bos = self.tokenizer.eos_token or "", self.tokenizer.bos_token
        text = text.removesuffix(eos) + eos if end else text
        add_bos = not (bos and text.startswith(bos))
        return self.tokenizer(text, add_special_tokens=add_bos, verbose=False)["input_ids"]

    def _by_turns(self, example: Example) -> Iterator[tuple[list[int], list[int]]]:
        """Finds each answer as the tokens that it adds to its prompt.

        Some templates rewrite an answer once another follows it. Such an answer gets a document of its own.
        """
        ids: list[int] = []
        mask: list[int] = []
        for index in example.answers:
            prompt = self._chat(example, example.messages[:index], add_generation_prompt=True)["input_ids"]
            answered = self._chat(example, example.messages[: index + 1])["input_ids"] + self.end
            if (start := common_prefix_length(prompt, answered)) < len(prompt) - _MOST_UNMATCHED:
                raise ValueError(
                    "it rewrites the prompt once that is answered, so the answer cannot be found"
                )
            if answered[: len(ids)] != ids or start < len(ids):
                yield ids, mask
                mask = []
            ids, mask = answered, mask + [0] * (start - len(mask)) + [1] * (len(answered) - start)
        yield ids, mask

    def _sequences(self, example: Example) -> Iterator[tuple[list[int], list[int]]]:
        """Yields the example's tokens, with a mask that is 1 on those to learn."""
        if example.text is not None:
            ids = self._plain(example.text, end=True) if example.text.strip() else []
            for start in range(0, len(ids) - 1, self.length):
                yield (piece := ids[start : start + self.length]), [1] * len(piece)
        elif not example.answers:
            return
        elif self.tokenizer.chat_template:
            turns = [index for index, each in enumerate(example.messages) if each["role"] == "assistant"]
            if self.marked and example.answers == turns:
                options = {"chat_template": self.marked, "return_assistant_tokens_mask": True}
                encoded = self._chat(example, example.messages, **options)
                yield encoded["input_ids"], encoded["assistant_masks"]
            else:
                yield from self._by_turns(example)
        elif example.plain:
            prompt, completion = (str(each["content"]) for each in example.messages)
            ids = self._plain(prompt + completion, end=True)
            start = common_prefix_length(self._plain(prompt, end=False), ids)
            yield ids, [0] * start + [1] * (len(ids) - start)
        else:
            raise ValueError("there is none. Use an instruction-tuned model, or give prompts and completions")

    def encode(self, examples: list[Example]) -> list[list[Document]]:
        """Returns groups of documents that must not be parted: a conversation's, or one piece of a text."""
        groups: list[list[Document]] = []
        noted: dict[str, list[str]] = defaultdict(list)
        for example in tqdm(examples, "tokenizing", leave=False, disable=ranks.rank() > 0 or None):
            try:
                sequences = [*self._sequences(example)]
            except (jinja2.TemplateError, TypeError, ValueError) as error:
                raise ValueError(f"{example.name}: cannot use the model's chat template: {error}") from error
            documents = [
                np.array([ids, np.where(mask, ids, IGNORED)], np.int32)[:, : self.length]
                for ids, mask in sequences
                if any(mask[1 : self.length])
            ]
            if any(len(ids) > self.length for ids, _ in sequences):
                fate = "truncated to" if documents else "dropped, since no answer starts within"
                noted[f"{fate} --length {self.length}"].append(example.name)
            elif not documents:
                noted["dropped, since there is no answer or text"].append(example.name)
            if documents:
                groups += [documents] if example.text is None else [[each] for each in documents]
        for fate, names in noted.items():
            shown = "; ".join(names[:_NAMES_SHOWN]) + "; ..." * (len(names) > _NAMES_SHOWN)
            ranks.say(f"{len(names):,} of {len(examples):,} rows {fate}: {shown}")
        if not groups:
            raise ValueError(f"no row has anything to learn: each was {' or '.join(noted)}")
        return groups


def hold_out(
    groups: list[list[Document]], share: float, seed: int
) -> tuple[list[list[Document]], list[list[Document]]]:
    """Returns the groups to train on and those held out, both in their original order."""
    count = min(max(round(share * len(groups)), share > 0), _MOST_HELD_OUT, len(groups) - 1)
    chosen = set(random.Random(seed).sample(range(len(groups)), count))
    return [each for n, each in enumerate(groups) if n not in chosen], [groups[n] for n in sorted(chosen)]


def as_dataset(groups: list[list[Document]]) -> Dataset:
    documents = [document for group in groups for document in group]
    columns = {"input_ids": [each[0] for each in documents], "labels": [each[1] for each in documents]}
    return Dataset.from_dict(columns)
