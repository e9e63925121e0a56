"""The command line of `train_gpt.py`."""

import argparse
from pathlib import Path

import pxmap as px

HEAD_SIZE = 32


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(
        description="Train a small byte-level GPT on any text file, across ranks.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="any file; with none, Python's language reference")
    add("--framework", choices=["torch", "mlx"], default="torch", help="what computes")
    add("--device", help="such as cuda or mps; with none, torch uses the CPU and MLX its default")

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=int, default=800, help="optimizer steps")
    add("--batch", type=int, default=16, help="rows per step, over all ranks")
    add("--context", type=int, default=64, help="bytes per row")
    add("--width", type=int, default=128, help=f"model width, a multiple of {HEAD_SIZE}")
    add("--depth", type=int, default=4, help="transformer blocks")
    add("--dropout", type=float, default=0.0, help="probability of dropping an activation")
    add("--lr", type=float, default=3e-3, help="peak learning rate")
    add("--seed", type=int, default=0, help="fixes the weights, batches and sample")

    add = parser.add_argument_group("parallelism").add_argument
    add("--mesh", type=sizes, default="dp=-1", help="such as dp=2,pp=2,tp=2; -1 takes the rest")
    add("--shard", action="store_true", help="split weights and optimizer state along dp too")
    add("--gather", choices=["step", "layer"], default="step", help="what --shard gathers at once")
    add("--accumulate", type=int, default=1, help="parts of a batch that run one after another")
    add("--microbatches", type=int, default=4, help="parts of a batch that flow along pp")
    add("--compression", choices=["bf16", "int8"], help="send gradients in fewer bits; lossy")

    add = parser.add_argument_group("output").add_argument
    add("--checkpoint", type=Path, metavar="FOLDER", help="save here, and resume from here")
    add("--save-every", type=int, default=100, metavar="STEPS", help="steps between saves")
    add("--stop", type=int, metavar="STEP", help="end after this step, to resume later")
    add("--export", type=Path, metavar="FILE", help="write the weights as one .safetensors file")
    add("--losses", type=Path, metavar="FILE", help="write each step's loss here, as CSV")
    add("--sample", type=int, default=300, help="bytes to generate at the end")
    args = parser.parse_args(argv)

    args.stop = args.steps if args.stop is None else min(args.stop, args.steps)
    counts = ["steps", "stop", "batch", "context", "width", "depth", "accumulate", "microbatches"]
    for name in (*counts, "save_every", "lr"):
        if not (value := getattr(args, name)) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0, not {value}")
    if args.width % HEAD_SIZE:
        parser.error(f"--width must be a multiple of {HEAD_SIZE}, not {args.width}")
    if not 0 <= args.dropout < 1:
        parser.error(f"--dropout must be at least 0 and below 1, not {args.dropout}")
    if args.seed < 0:
        parser.error(f"--seed must be 0 or more, not {args.seed}")
    if args.gather != "step" and not args.shard:
        parser.error("--gather needs --shard")
    if args.export and args.export.suffix != ".safetensors":
        parser.error(f"--export needs a name that ends in .safetensors, not {args.export}")
    if args.checkpoint and args.checkpoint.suffix == ".safetensors":
        parser.error("--checkpoint is a folder. For one .safetensors file, use --export.")
    if args.text and args.losses and args.text.resolve() == args.losses.resolve():
        parser.error(f"--losses would overwrite the text, {args.text}. Name another file.")
    device = args.device or {"torch": "cpu", "mlx": "mlx"}[args.framework]
    if ("mlx" in device) != (args.framework == "mlx") or "numpy" in device:
        parser.error(f"--device {device} is not a device of --framework {args.framework}")
    config = px.Config(compression=args.compression)
    try:
        args.mesh = px.Mesh(**args.mesh, device=device, config=config)
    except px.PxmapError as error:
        parser.error(str(error))
    return args


def sizes(text):
    """The size of each axis. Tensor parallelism talks most, so its ranks are neighbours."""
    pairs = [item.replace(" ", "").partition("=") for item in text.split(",")]
    given = {name: size for name, _, size in pairs}
    numbers = all(size.removeprefix("-").isdecimal() for size in given.values())
    if not numbers or len(given) < len(pairs) or not given.keys() <= {"dp", "pp", "tp"}:
        raise argparse.ArgumentTypeError(f"{text!r} is not like dp=2,pp=2,tp=2, or a part of that")
    return {name: int(given.get(name, 1)) for name in ("dp", "pp", "tp")}
