"""Fine-tune a transformers MoE model on a text file, with its experts running on moe_gg.

python examples/finetune.py allenai/OLMoE-1B-7B-0924 --data notes.txt --recipe fp8 --lora 16
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import moe_gg


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a transformers MoE model on a text file.")
    parser.add_argument("model", help="a model's name or folder")
    parser.add_argument("--data", type=Path, required=True, help="a UTF-8 text file")
    parser.add_argument("--recipe", default="bf16", help="a precision recipe's name or TOML file")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="train LoRA on the experts only")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=1024, help="tokens in a sequence")
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--output", type=Path, default=Path("finetuned"), help="a new or empty folder")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.length - 1) < 1 or args.lora < 0:
        parser.error("--steps and --batch must be at least 1, --length at least 2 and --lora at least 0")
    if args.output.is_file() or any(args.output.glob("*")):
        parser.error(f"--output {args.output} is not empty")
    try:
        text = args.data.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.data} as UTF-8 text: {error}")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < args.length:
        parser.error(f"{args.data} has {len(tokens)} tokens, fewer than --length {args.length}")
    sequences = [{"input_ids": ids, "labels": ids} for ids in tokens.unfold(0, args.length, args.length)]

    # Trained weights stay in fp32, because bf16 would round small updates away. Frozen ones need not.
    on_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if on_gpu and args.lora else torch.float32
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, use_kernels=False)
    model.to("cuda" if on_gpu else "cpu")
    report = moe_gg.swap(model, args.recipe)  # the one line
    print(report)

    if args.lora:
        from peft import LoraConfig, get_peft_model

        targets = [
            f"{layer.name}.{name}"
            for layer in report.layers
            for name, weight in model.get_submodule(layer.name).named_parameters(recurse=False)
            if weight.dim() > 1 and not name.endswith("bias")
        ]
        lora = LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules=[], target_parameters=targets)
        model = get_peft_model(model, lora)

    training = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        learning_rate=args.learning_rate,
        bf16=on_gpu,
        gradient_checkpointing=True,
        dataloader_pin_memory=on_gpu,
        logging_steps=max(1, args.steps // 20),
        save_strategy="no",
        report_to="none",
    )
    trainer = Trainer(model, training, train_dataset=sequences)
    trainer.train()
    trainer.save_model()
    tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
