"""What `moe-gg finetune` reads and learns from: every form of the same rows gives the same documents."""

import csv
import json
from datetime import date

import pytest

trl = pytest.importorskip("trl")
import datasets  # noqa: E402
import tiny_chat  # noqa: E402
from tiny_chat import turn, write_lines  # noqa: E402

from moe_gg.cli.finetune.documents import Encoder, hold_out  # noqa: E402
from moe_gg.cli.finetune.examples import read_examples  # noqa: E402

# A reader that guesses types would change each of these answers.
PAIRS = [('agent, "the" one?', "007"), ("when;\nwhere", "2024-01-01"), ("NA", "null")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
TWO_TURNS = turn("a", "B") + turn("c", "D")


def learned(source, template=tiny_chat.TEMPLATE, length=64):
    """Each document as text, with the tokens that have no label in brackets."""
    tokenizer, texts = tiny_chat.tokenizer(template), []
    groups = Encoder(tokenizer, length, date(2020, 2, 3)).encode(read_examples([str(source)], None, "train"))
    for ids, labels in (document for group in groups for document in group):
        assert ((labels == ids) | (labels == -100)).all()
        pieces = zip(tokenizer.convert_ids_to_tokens(ids.tolist()), labels, strict=True)
        texts.append(
            "".join(f"[{token}]" if label < 0 else token for token, label in pieces).replace("][", "")
        )
    return texts


def as_csv(rows, encoding="utf-8", **dialect):
    def write(path):
        with path.open("w", encoding=encoding, newline="") as file:
            csv.writer(file, **dialect).writerows(rows)

    return write


def as_lines(row_of):
    return lambda path: write_lines(path, [row_of(*pair) for pair in PAIRS])


def as_folder(path):
    path.mkdir()
    datasets.Dataset.from_list(ROWS).to_parquet(path / "train.parquet")
    datasets.Dataset.from_list(ROWS[:1]).to_parquet(path / "test.parquet")


def as_saved(path):
    """`map` leaves a file of its own in the folder."""
    rows = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=rows, test=rows.take(1)).save_to_disk(path)
    datasets.load_from_disk(path).map(lambda row: {"completion": "other"})


def sharegpt(question, answer):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]}


FORMS = {
    "pairs.jsonl": lambda path: write_lines(path, ROWS),
    "messages.jsonl": as_lines(lambda *pair: {"id": 1, "prompt": "unused", "messages": turn(*pair)}),
    "parts.jsonl": as_lines(lambda *pair: {"messages": turn(*([{"type": "text", "text": t}] for t in pair))}),
    "sharegpt.json": as_lines(sharegpt),
    "turns.jsonl": as_lines(lambda *pair: {"prompt": turn(*pair)[:1], "completion": turn(*pair)[1:]}),
    "windows.JSON": lambda path: path.write_text(json.dumps(ROWS, indent=1), "utf-8-sig", newline="\r\n"),
    "plain.csv": as_csv([("prompt", "completion"), *PAIRS]),
    "excel.csv": as_csv([("Prompt ", "Completion"), *PAIRS, ("", "")], "utf-8-sig", delimiter=";"),
    "typed.csv": lambda path: path.write_text(
        '\nprompt, completion\n"agent, ""the"" one?", 007\n"when;\nwhere", "2024-01-01"\nNA, null'
    ),
    "cells.tsv": as_csv([["messages"], *([json.dumps(turn(*pair))] for pair in PAIRS)], delimiter="\t"),
    "rows[1].parquet": lambda path: datasets.Dataset.from_list(ROWS).data.table.to_pandas().to_parquet(path),
    "dataset": as_folder,
    "saved": as_saved,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(name, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    FORMS[name](tmp_path / name)
    assert learned(tmp_path / name) == [f"[<u>{question}</s><a>]{answer}</s>" for question, answer in PAIRS]


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [TWO_TURNS[0], {"role": "assistant", "content": None, "tool_calls": [call]}]}


def test_a_tools_arguments_are_learned_alike_from_strings_objects_and_parquet(tmp_path):
    calls = "m.content }}{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}"
    template, arguments = tiny_chat.TEMPLATE.replace("m.content }}", calls), ['{"x": 1}', '{"y": "b"}']
    objects = [calling(json.loads(each)) for each in arguments]
    datasets.Dataset.from_list(objects).to_parquet(tmp_path / "a.parquet")
    write_lines(tmp_path / "objects.jsonl", objects)
    write_lines(tmp_path / "openai.jsonl", map(calling, arguments))
    for file in tmp_path.iterdir():
        assert learned(file, template) == [f"[<u>a</s><a>]{each}</s>" for each in arguments], file
    with pytest.raises(ValueError, match="line 1: .* no form for tool calls"):
        learned(tmp_path / "openai.jsonl")


GOOD = json.dumps({"messages": TWO_TURNS}) + "\n\n"
BAD = {
    "cut.jsonl": (GOOD + GOOD[:20], "line 3: not JSON"),
    "keys.jsonl": (GOOD + '{"question": "a"}', "line 3: a row needs messages.*'question'"),
    "role.jsonl": (GOOD + GOOD.replace("user", "me"), "line 3: the role of entry 1 .* got 'me'"),
    "number.json": (
        '[{"text": "a"}, {"prompt": "a", "completion": 7}]',
        "row 2: completion must be a string",
    ),
    "image.jsonl": (json.dumps({"messages": turn([{"type": "image"}], "a")}), "line 1: .* not text"),
    "call.jsonl": (json.dumps(calling("x=1")), "line 1: the arguments of a tool call in entry 2"),
    "comma.csv": ('prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: it has 3 cells"),
    "quote.csv": ('prompt,completion\na,"b\nc,d\n', "line 2: unexpected end of data"),
    "empty.jsonl": ("\n", "has no rows"),
    "text.parquet": ("prompt,completion", "as Parquet"),
    "sheet.xlsx": ("", "must end in one of"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_row_is_named(name, tmp_path):
    content, cause = BAD[name]
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        learned(tmp_path / name)


FORGETFUL = tiny_chat.TEMPLATE.replace("m.content", "m.content if loop.last else m.content | lower")
TEMPLATES = {
    "plain": (tiny_chat.TEMPLATE, ["[<u>a</s><a>]B</s>[<u>c</s><a>]D</s>"]),
    "marked": (tiny_chat.MARKED, ["[<u>a</s><a>]B</s>[<u>c</s><a>]D</s>"]),
    "marked without the end": (
        tiny_chat.MARKED.replace("</s>{% endgeneration %}", "{% endgeneration %}</s>"),
        ["[<u>a</s><a>]B</s>[<u>c</s><a>]D</s>"],
    ),
    "no end token": (
        tiny_chat.TEMPLATE.replace("</s>", ""),
        ["[<u>a<a>]B</s>", "[<u>a<a>B<u>c<a>]D</s>"],
    ),
    "rewrites earlier answers": (FORGETFUL, ["[<u>a</s><a>]B</s>", "[<u>a</s><a>b</s><u>c</s><a>]D</s>"]),
    "ends earlier answers with another token, as GPT-OSS's does": (
        tiny_chat.MARKED.replace("</s>{% endg", "{{ '</s>' if loop.last else '\0' }}{% endg"),
        ["[<u>a</s><a>]B</s>", "[<u>a</s><a>B\0<u>c</s><a>]D</s>"],
    ),
    "dated": (
        "{{ strftime_now('%F') }}" + tiny_chat.MARKED,
        ["[2020-02-03<u>a</s><a>]B</s>[<u>c</s><a>]D</s>"],
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_answers_are_learned(name, tmp_path):
    template, want = TEMPLATES[name]
    assert learned(write_lines(tmp_path / "a.jsonl", [{"messages": TWO_TURNS}]), template) == want


def test_answers_inside_a_prompt_or_of_no_weight_are_not_learned(tmp_path):
    rows = [{"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}]
    rows += [{"messages": [each | {"weight": int(index > 1)} for index, each in enumerate(TWO_TURNS)]}]
    documents = learned(write_lines(tmp_path / "a.jsonl", rows), tiny_chat.MARKED)
    assert documents == ["[<u>a</s><a>B</s><u>c</s><a>]D</s>"] * 2


def test_a_model_with_no_template_learns_completions_and_refuses_conversations(tmp_path):
    assert learned(write_lines(tmp_path / "a.jsonl", ROWS[2:]), None) == ["[NA]null</s>"]
    with pytest.raises(ValueError, match="line 2: cannot use the model's chat template: there is none"):
        learned(write_lines(tmp_path / "a.jsonl", [ROWS[0], {"messages": TWO_TURNS}]), None)


def test_a_long_text_is_split_and_a_long_conversation_is_reported(tmp_path, capsys):
    (tmp_path / "a.txt").write_bytes(b"one\r\ntwo\r\n")
    assert learned(tmp_path / "a.txt", length=5) == ["one\nt", "wo\n</s>"]
    turns = [turn("a", "B"), turn("a", "BBBBB"), turn("aaaaa", "B"), turn("a", " "), turn("a", "B")[:1]]
    file = write_lines(tmp_path / "a.jsonl", [{"messages": each} for each in turns])
    assert learned(file, length=10) == ["[<u>a</s><a>]B</s>", "[<u>a</s><a>]BB"]
    assert capsys.readouterr().out.replace(f"{file}, ", "").splitlines() == [
        "1 of 5 rows truncated to --length 10: line 2",
        "1 of 5 rows dropped, since no answer starts within --length 10: line 3",
        "2 of 5 rows dropped, since there is no answer or text: line 4; line 5",
    ]


@pytest.mark.parametrize(
    ("count", "share", "held"), [(1, 0.5, 0), (4, 0.05, 1), (40, 0, 0), (9000, 0.05, 200)]
)
def test_held_out_examples_are_not_trained_on(count, share, held):
    train, held_out = hold_out([*range(count)], share, seed=0)
    assert len(held_out) == held and sorted(train + held_out) == [*range(count)]
