"""Small models, small runs, and real processes to run them in."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from adapters.config import SftConfig
from adapters.tuning.sft import fine_tune
from gpt.config import PretrainConfig
from gpt.model import store
from gpt.model.shape import Shape
from gpt.model.transformer import GPT
from gpt.recipes import load_config
from gpt.storage.run_folder import read_metrics
from gpt.tokenizer import CharTokenizer
from gpt.train.pretrain import pretrain

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
GRAFT = str(BIN / "graft")
PRETRAIN_RECIPE = str(ROOT / "tests" / "tiny-pretrain.yaml")
SFT_RECIPE = str(ROOT / "tests" / "tiny-sft.yaml")
ASCII = CharTokenizer.fit([])


class UncapturedGraphs:
    """Lets a CPU decode in a graph's rounded sizes, and compile for them as a GPU does."""

    def __init__(self, *_):
        pass

    clear = __init__

    def __call__(self, run, inputs, key):
        return run(*inputs)


def real_data(name):
    path = Path(os.environ.get("GRAFT_DATA", "/nonexistent"), name)
    if not path.exists():
        pytest.skip(f"GRAFT_DATA does not hold {name}")
    return path


def random_model(seed=0, **switches):
    """Every weight is random and large, so that no part of the model can be wrong unnoticed."""
    sizes = {"layers": 2, "width": 32, "heads": 4, "context": 128, "vocab_size": ASCII.vocab_size}
    torch.manual_seed(seed)
    model = GPT(Shape(**sizes | switches))
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float("norm.weight" in name), 0.2)
    return model.eval()


@torch.no_grad()
def greedy_without_cache(model, prompt, count):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count and tokens[-1] != ASCII.end_id:
        tokens.append(model(torch.tensor([tokens]))[0, -1, : ASCII.vocab_size].argmax().item())
    return tokens[len(prompt) :]


def save_model(model, folder, tokenizer=ASCII):
    store.save_model(model, tokenizer, folder)
    return folder


def stored_weights(folder):
    return {name: lazy.read() for name, lazy in store.open_model(folder).lazy_weights.items()}


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def run_pretrain(folder, *keys):
    pretrain(load_config(PretrainConfig, PRETRAIN_RECIPE, [f"run.dir={folder}", *keys]))
    return folder


def run_sft(folder, *keys):
    fine_tune(load_config(SftConfig, SFT_RECIPE, [f"run.dir={folder}", *keys]))
    return folder


def curve(run):
    return [row[key] for row in read_metrics(run) for key in ("loss", "val_loss") if key in row]


def last_tensors(run):
    """Weights and optimizer state of the newest checkpoint."""
    files = max((run / "checkpoints").glob("step-*")).glob("*.safetensors")
    return {name: value.clone() for file in files for name, value in load_file(file).items()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def torchrun(ranks=2):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [BIN / "torchrun", f"--nproc-per-node={ranks}", *address]


def deepspeed(ranks=2):
    return [BIN / "deepspeed", f"--num_gpus={ranks}", f"--master_port={free_port()}"]


def execute(*command, check=True, **options):
    result = subprocess.run(
        list(map(str, command)), cwd=ROOT, capture_output=True, text=True, timeout=900, **options
    )
    assert not (check and result.returncode), result.stdout + result.stderr
    return result
