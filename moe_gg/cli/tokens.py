"""Loads and checks a pretrained model's tokenizer. Only a call imports transformers."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from moe_gg.integrations.checkpoints.loading import read_config

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_tokenizer(model: str) -> "PreTrainedTokenizerBase":
    """Loads the tokenizer of `model`, a name or a folder. A damaged or missing file is named."""
    from transformers import AutoTokenizer

    from moe_gg.integrations.checkpoints.damage import naming_damaged_files

    config, _ = read_config(model, {})
    try:
        with naming_damaged_files(model):
            tokenizer = AutoTokenizer.from_pretrained(model, config=config)
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise ValueError(f"cannot load the tokenizer of {model}: {error}") from error
    # With no files, transformers makes a tokenizer that knows little but the special tokens.
    if len(tokenizer.get_vocab().keys() - tokenizer.all_special_tokens) < 2:
        raise ValueError(f"{model} has no tokenizer.json. Save the model's tokenizer there too")
    return tokenizer


def check_vocabulary(tokens: Tensor, embedding: nn.Embedding, model: str) -> None:
    if (largest := int(tokens.max())) >= embedding.num_embeddings:
        raise ValueError(
            f"the tokenizer of {model} is another model's: it gives the id {largest}, and config.json has a "
            f"vocabulary of {embedding.num_embeddings}"
        )
