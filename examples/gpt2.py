"""Which format can GPT-2 afford? Measures its weights and its perplexity, and generates text."""

import argparse
import dataclasses
import json
import math
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
from tokenizers import CompiledTokenizer, Tokenizer

import gpt2_model
import jaxmma

UNQUANTIZED = "float32"
FORMATS = [UNQUANTIZED, "mxfp8", "mxfp6_e2m3", "nvfp4", "mxfp4"]
COLUMNS = {"weights": "weights only", "both": "weights and activations"}
FILES = ("config.json", "tokenizer.json", "model.safetensors")


@dataclasses.dataclass(frozen=True)
class Model:
    parameters: gpt2_model.Parameters
    tokenizer: CompiledTokenizer
    heads: int
    context: int

    def weights_in(self, format: str) -> gpt2_model.Parameters:
        if format == UNQUANTIZED:
            return self.parameters
        return gpt2_model.quantize(self.parameters, format)


def find_folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    try:
        files = [huggingface_hub.hf_hub_download(name, file) for file in FILES]
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} is not a folder, and downloading it failed: {error}") from None
    return Path(files[0]).parent


def load(name: str) -> Model:
    folder = find_folder(name)
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig")).compile()
    config = json.loads((folder / "config.json").read_bytes())
    try:
        parameters = gpt2_model.arrange(jaxmma.load_safetensors(folder), config["n_layer"])
        return Model(parameters, tokenizer, config["n_head"], len(parameters["wpe.weight"]))
    except KeyError as error:
        raise ValueError(f"{folder} is not a GPT-2 checkpoint: it has no {error}") from None


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None


def perplexity(
    model: Model, weights: gpt2_model.Parameters, tokens: list[int], activations: str | None
) -> float:
    """Over windows as long as the model's context, which do not overlap."""
    windows = (tokens[i : i + model.context] for i in range(0, len(tokens) - 1, model.context))
    losses = [gpt2_model.losses(weights, jnp.array(w), model.heads, activations) for w in windows]
    return math.exp(jnp.concatenate(losses).mean())


def report_perplexity(options: argparse.Namespace) -> None:
    text = read_text(options.text)
    model = load(options.model)
    tokens = model.tokenizer.encode(text).ids[: options.tokens]
    if len(tokens) < 2:
        raise ValueError(f"perplexity needs two tokens or more; {options.text} gave {len(tokens)}")
    print(f"Perplexity on {len(tokens)} tokens of {options.text.name}\n")
    print("| format |", " | ".join(COLUMNS[column] for column in options.quantize), "|")
    print("|---" * (1 + len(options.quantize)) + "|", flush=True)
    for format in options.formats:
        weights = model.weights_in(format)
        inputs = [
            format if c == "both" and format != UNQUANTIZED else None for c in options.quantize
        ]
        values = {x: perplexity(model, weights, tokens, x) for x in dict.fromkeys(inputs)}
        print(f"| {format} |", " | ".join(f"{values[x]:.2f}" for x in inputs), "|", flush=True)


def report_weights(options: argparse.Namespace) -> None:
    weights = gpt2_model.linear_weights(load(options.model).parameters)
    print(jaxmma.compare_formats(weights, options.formats, axis=-2))


def generate(options: argparse.Namespace) -> None:
    if not 0 <= options.temperature < math.inf:
        raise ValueError(f"--temperature is {options.temperature}; expected 0 or more")
    model = load(options.model)
    prompt = model.tokenizer.encode(options.prompt).ids
    if not prompt or len(prompt) + options.tokens > model.context:
        raise ValueError(
            f"the prompt has {len(prompt)} tokens; expected at least one, and at most "
            f"{model.context} together with --tokens {options.tokens}"
        )
    tokens = gpt2_model.generate(
        model.weights_in(options.format), jnp.array(prompt), jax.random.key(options.seed),
        model.heads, options.tokens, options.temperature,
    )  # fmt: skip
    print(model.tokenizer.decode(prompt + tokens.tolist(), skip_special_tokens=False))


def format_name(name: str) -> str:
    try:
        return UNQUANTIZED if name.lower() == UNQUANTIZED else jaxmma.Format.named(name).name
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, {UNQUANTIZED}") from None


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def command(name: str, run: object, summary: str) -> argparse.ArgumentParser:
        defaults = argparse.ArgumentDefaultsHelpFormatter
        sub = commands.add_parser(name, help=summary, description=summary, formatter_class=defaults)
        sub.set_defaults(run=run)
        sub.add_argument(
            "--model", default="openai-community/gpt2", help="a folder, or a Hugging Face model"
        )
        return sub

    sub = command("weights", report_weights, "Compare the formats on the linear layers' weights.")
    sub.add_argument("--formats", nargs="+", help="the rows; None is all of them")

    sub = command("perplexity", report_perplexity, "Tabulate the perplexity of a text file.")
    sub.add_argument("text", type=Path, help="a UTF-8 text file")
    sub.add_argument("--formats", nargs="+", type=format_name, default=FORMATS, help="the rows")
    sub.add_argument(
        "--quantize",
        nargs="+",
        choices=COLUMNS,
        default=list(COLUMNS),
        help="the columns: the weights alone, or both weights and activations",
    )
    sub.add_argument("--tokens", type=count, default=4096, help="how many of its tokens to read")

    sub = command("generate", generate, "Continue a prompt with quantized weights.")
    sub.add_argument("prompt", help="the text to continue")
    sub.add_argument("--format", type=format_name, default="nvfp4", help="that of the weights")
    sub.add_argument("--tokens", type=count, default=40, help="how many to generate")
    sub.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest token")
    sub.add_argument("--seed", type=int, default=0, help="for sampling")
    return parser


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    try:
        options.run(options)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
