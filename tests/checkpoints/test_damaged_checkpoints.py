"""A checkpoint with one random fault loads as the right model, or is refused with one clear error."""

import json
import random

import pytest
import torch

pytest.importorskip("transformers")

from loaded import assert_same_bits
from published import FURTHER, LAYOUTS, edit_config, edit_tensors

import moe_gg

DTYPES = [torch.uint8, torch.int8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2]
VALUES = [None, True, 0, 7, 64, 1.5, "", "other", [], [1], {}, {"a": 1}]


def damage_a_tensor(tensors, draw):
    """Faults that no header shows, such as other values, are not drawn."""
    experts = draw.random() < 0.7
    key = draw.choice(sorted(key for key, t in tensors.items() if (".experts." in key) == experts))
    t, kind = tensors.pop(key), draw.choice(["drop", "rename", "cut", "axis", "turn", "empty", "dtype"])
    if kind == "rename":
        tensors[
            draw.choice([f"{key}_2", key[:-1], key.replace(".", ".9", 1), key.replace(".0.", ".99.") + "x"])
        ] = t
    elif kind == "dtype":
        tensors[key] = torch.zeros(t.shape, dtype=draw.choice([each for each in DTYPES if each != t.dtype]))
    elif kind != "drop":
        shapes = {"axis": (2, *t.shape), "empty": (*t.shape[:-1], 0), "cut": (*t.shape[:-1], t.numel() + 1)}
        turned = t.shape[::-1] if t.shape[::-1] != t.shape else (3, 1, *t.shape)
        tensors[key] = torch.zeros(shapes.get(kind, turned), dtype=t.dtype)
    return kind, key


def damage_the_config(config, draw):
    entries, key = config, draw.choice(["quantization_config"] * 6 + ["hidden_size", "model_type"])
    while isinstance(entries[key], dict) and entries[key] and draw.random() < 0.85:
        entries, key = entries[key], draw.choice(sorted(entries[key]))
    if draw.random() < 0.25:
        return "drop", key, entries.pop(key)
    entries[key] = draw.choice(VALUES)
    return key, json.dumps(entries[key])


@pytest.mark.slow_except("0")
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("layout", LAYOUTS | FURTHER)
def test_one_fault(layout, seed, copy_of):
    folder, draw = copy_of(layout), random.Random(f"{layout} {seed}")
    intact = {file: file.read_bytes() for file in folder.iterdir()}
    want = {experts: moe_gg.from_pretrained(folder, experts=experts) for experts in (None, "bf16")}
    faults = []
    for _ in range(12 if seed else 4):
        edit, damage = draw.choice([(edit_tensors, damage_a_tensor), (edit_config, damage_the_config)])
        edit(folder, lambda content, damage=damage: faults.append(damage(content, draw)))
        experts = draw.choice([*want])
        print(faults[-1], experts)
        try:
            model = moe_gg.from_pretrained(folder, experts=experts)
        except ValueError as error:
            assert "\n" not in str(error) and any(word in str(error) for word in ("config", "checkpoint"))
        else:
            assert_same_bits(model, want[experts])
        for file, content in intact.items():
            file.unlink()
            file.write_bytes(content)
