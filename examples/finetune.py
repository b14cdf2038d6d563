"""Fine-tune a transformers MoE model on a text file, with its experts running on moe_gg.

python examples/finetune.py allenai/OLMoE-1B-7B-0924 --data notes.txt --lora 16 --experts nvfp4
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer, Trainer, TrainingArguments

import moe_gg
from moe_gg.cli.arguments import Parser
from moe_gg.cli.text_files import read_file
from moe_gg.cli.tokens import check_vocabulary, tokenize

PACKED = ["nvfp4", "mxfp4", "fp8_128x128"]


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(description="Fine-tune a transformers MoE model on a text file.")
    parser.add_argument("model", help="a model's name or folder")
    parser.add_argument("--data", type=Path, required=True, help="a UTF-8 text file")
    parser.add_argument("--held-out", type=Path, help="another, whose loss is shown before and after")
    parser.add_argument("--recipe", default="bf16", help="a precision recipe's name or TOML file")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="train LoRA on the experts only")
    parser.add_argument(
        "--experts", choices=[*PACKED, "bf16"], help="the frozen experts' format (default: as stored)"
    )
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=1024, help="tokens in a sequence")
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--output", type=Path, default=Path("finetuned"), help="a new or empty folder")
    return parser


def read_sequences(path: Path, model: str, length: int) -> list[dict[str, torch.Tensor]]:
    tokens = tokenize(read_file(path), model)
    if len(tokens) < length:
        raise ValueError(f"{path} has {len(tokens)} tokens, fewer than --length {length}")
    return [{"input_ids": ids, "labels": ids} for ids in tokens.unfold(0, length, length)]


def with_lora(model: torch.nn.Module, experts: list[str], rank: int) -> torch.nn.Module:
    """An adapter on every weight of the modules named `experts`."""
    from peft import LoraConfig, get_peft_model

    targets = [
        f"{module}.{name}"
        for module in experts
        for name, weight in model.get_submodule(module).named_parameters(recurse=False)
        if weight.dim() > 1 and not name.endswith(("bias", "_scales", "_factors"))
    ]
    return get_peft_model(
        model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=[], target_parameters=targets)
    )


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    if min(args.steps, args.batch, args.length - 1) < 1 or args.lora < 0:
        parser.error("--steps and --batch must be at least 1, --length at least 2 and --lora at least 0")
    if args.experts in PACKED and not args.lora:
        parser.error(f"--experts {args.experts} freezes the experts: give --lora RANK too")
    if args.output.is_file() or any(args.output.glob("*")):
        parser.error(f"--output {args.output} is not empty")

    # Trained weights stay in fp32, because bf16 would round small updates away. Frozen ones need not.
    on_gpu = torch.cuda.is_available()
    try:
        recipe = moe_gg.Recipe.load(args.recipe)
        sequences = read_sequences(args.data, args.model, args.length)
        held_out = read_sequences(args.held_out, args.model, args.length) if args.held_out else []
        model = moe_gg.from_pretrained(
            args.model,
            experts=args.experts if args.lora else "bf16",
            dtype=torch.bfloat16 if on_gpu and args.lora else torch.float32,
            device_map="cuda" if on_gpu else "cpu",
            use_kernels=False,
        )
        tokens = torch.cat([each["input_ids"] for each in sequences + held_out])
        check_vocabulary(tokens, model.get_input_embeddings(), args.model)
    except (ValueError, OSError) as error:
        parser.error(" ".join(str(error).splitlines()))
    report = moe_gg.swap(model, recipe)
    print(report)
    if args.lora:
        model = with_lora(model, [layer.name for layer in report.layers], args.lora)

    renamed = hasattr(TrainingArguments, "activation_checkpointing")  # in transformers 5.27, not in 5.17
    training = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        per_device_eval_batch_size=args.batch,
        learning_rate=args.learning_rate,
        bf16=on_gpu,
        dataloader_pin_memory=on_gpu,
        logging_steps=max(1, args.steps // 20),
        save_strategy="no",
        report_to="none",
        **{"activation_checkpointing" if renamed else "gradient_checkpointing": True},
    )
    trainer = Trainer(model, training, train_dataset=sequences)
    before = held_out and trainer.evaluate(held_out)["eval_loss"]
    trainer.train()
    trainer.save_model()
    AutoTokenizer.from_pretrained(args.model).save_pretrained(args.output)
    if held_out:
        print(f"held-out loss: {before:.4f} before, {trainer.evaluate(held_out)['eval_loss']:.4f} after")


if __name__ == "__main__":
    main()
