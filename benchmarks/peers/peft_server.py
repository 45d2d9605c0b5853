"""transformers with peft behind `/v1/completions`: `python -m ... BASE ADAPTERS PORT DTYPE`.

Requests that arrive together share one `generate`, with peft's `adapter_names` for each row.
"""

import asyncio
import sys
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

GATHER_SECONDS = 0.003


def load_with_adapters(base: str, adapters: Path, dtype: str) -> Any:
    first, *others = sorted(adapters.iterdir())
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    options = {"autocast_adapter_dtype": False}
    model = PeftModel.from_pretrained(model, first, first.name, **options)
    for folder in others:
        model.load_adapter(folder, folder.name, **options)
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def generate(model: Any, names: list[str], **inputs: Any) -> torch.Tensor:
    mixed = {"adapter_names": names} if len(set(names)) > 1 else {}
    if not mixed and model.active_adapter != names[0]:
        model.set_adapter(names[0])
    return model.generate(**inputs, **mixed, do_sample=False)[:, inputs["input_ids"].size(1) :]


def main(base: str, adapters: str, port: str, dtype: str) -> None:
    import uvicorn
    from fastapi import FastAPI

    model, app = load_with_adapters(base, Path(adapters), dtype), FastAPI()
    tokenizer = AutoTokenizer.from_pretrained(base, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    waiting: list[dict[str, Any]] = []
    turn = asyncio.Lock()

    def answer(batch: list[dict[str, Any]]) -> None:
        inputs = tokenizer([body["prompt"] for body in batch], padding=True, return_tensors="pt")
        rows = generate(
            model,
            [body["model"] for body in batch],
            **inputs.to(model.device),
            max_new_tokens=batch[0]["max_tokens"],
            pad_token_id=tokenizer.eos_token_id,
        )
        for body, row in zip(batch, rows.tolist(), strict=True):
            count = [*row, tokenizer.eos_token_id].index(tokenizer.eos_token_id)
            usage = {"completion_tokens": min(count + 1, len(row))}
            body["reply"] = {"choices": [{"text": tokenizer.decode(row[:count])}], "usage": usage}

    @app.post("/v1/completions")
    async def complete(body: dict[str, Any]) -> Any:
        waiting.append(body)
        async with turn:
            seen = 0
            while "reply" not in body and seen < len(waiting):
                seen = len(waiting)
                await asyncio.sleep(GATHER_SECONDS * (1 if seen == 1 else 10))
            if "reply" not in body:
                batch, waiting[:] = waiting[:], []
                await asyncio.to_thread(answer, batch)
        return body["reply"]

    app.add_api_route("/health", lambda: {"status": "ok"})
    uvicorn.run(app, port=int(port), log_level="warning")


if __name__ == "__main__":
    main(*sys.argv[1:])
