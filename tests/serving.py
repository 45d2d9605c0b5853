"""Real servers on loopback, and adapters to put in them."""

import os
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass

import peft
import torch

from gpt.model.store import open_model
from tests.helpers import GRAFT


def status_of(url, data=None, **headers):
    try:
        return urllib.request.urlopen(urllib.request.Request(url, data, headers)).status
    except urllib.error.HTTPError as error:
        return error.code


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@dataclass
class Server:
    url: str
    process: subprocess.Popen

    def metric(self, prefix):
        lines = urllib.request.urlopen(f"{self.url}/metrics").read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(prefix))


@contextmanager
def started(command, cwd=None, **environment):
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | environment, "cwd": cwd}
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            url = next(line.split()[-1] for line in process.stdout if line.startswith("serving"))
            assert status_of(f"{url}/health") == 200
            yield Server(url, process)
        finally:
            process.terminate()


def serving(*arguments, **environment):
    return started([GRAFT, "serve", *arguments, "--port=0"], **environment)


def peft_adapter(base, folder, seed, rank=4, **options):
    """A random adapter, made and saved by peft. Returns peft's model with it."""
    torch.manual_seed(seed)
    layers = ["q_proj", "v_proj", "up_proj", "down_proj"]
    config = peft.LoraConfig(r=rank, target_modules=layers, init_lora_weights=False, **options)
    model = peft.get_peft_model(open_model(base).load(), config).eval()
    model.save_pretrained(folder)
    return model
