"""Compiling the decode step while the server already answers.

A process of its own compiles one block of the same shape, which fills a cache on disk. The
server then only has to load that. In a thread, compiling would hold Python's lock for a minute.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

from adapters.answering.assistant import Assistant, start_engine
from gpt.device.hardware import DTYPES, default_device, missing_for_compiling
from gpt.generate.weights import quantized_linear
from gpt.model.loading.compressed import replace_linears
from gpt.model.loading.lazy import held_weights, materialise
from gpt.model.shape import Shape
from gpt.model.transformer import GPT
from gpt.tokenizer import CharTokenizer
from serve.children import start_module
from serve.worker import Worker

logger = logging.getLogger(__name__)


@contextmanager
def compiling(assistant: Assistant, worker: Worker) -> Iterator[None]:
    model = assistant.model
    if missing := missing_for_compiling(model.device):
        logger.warning("running uncompiled, which is slower: torch.compile needs %s", missing)
        yield
        return
    shape = model.shape.model_dump_json(include=set(Shape.model_fields))
    dtype = str(model.dtype).removeprefix("torch.")
    helper = start_module(__name__, shape, dtype, assistant.quantize or "")

    def hand_over() -> None:
        errors = helper.communicate()[1]
        if helper.returncode == 0:
            worker.when_idle(assistant.engine.decode.compile)
        elif helper.returncode > 0 and "KeyboardInterrupt" not in errors:
            logger.warning("running uncompiled: %s", errors.strip().rpartition("\n")[2])

    Thread(target=hand_over, name="warmup", daemon=True).start()
    try:
        yield
    finally:
        helper.kill()


def _fill_cache(shape: str, dtype: str, quantize: str) -> None:
    os.nice(19)
    tokenizer = CharTokenizer.fit([])
    small = {"layers": 1, "vocab_size": tokenizer.vocab_size}
    model = GPT(Shape.model_validate_json(shape).model_copy(update=small))
    weights, device = held_weights(model), default_device()
    if linear := quantized_linear(quantize, device):
        replace_linears(model, linear)
    materialise(model, weights, DTYPES[dtype], device)
    decode = start_engine(model, tokenizer, quantize == "int8")[0].decode
    decode.compile()
    sys.exit(not decode.is_compiled)  # it has said why


if __name__ == "__main__":
    _fill_cache(*sys.argv[1:])
