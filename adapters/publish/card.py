"""The card of a published model or adapter: its data and their licences, scores, and use."""

from pathlib import Path

import yaml

from adapters.lora import layers as lora
from adapters.manifest import Manifest, read_manifest
from gpt.data.sources.parts import HUB_NAME, is_remote, without_secrets
from gpt.storage.run_folder import CONFIG_FILE, read_metrics, result_of

DATA_LICENCES = {
    "HuggingFaceFW/fineweb": "ODC-By",
    "HuggingFaceFW/fineweb-edu": "ODC-By",
    "HuggingFaceTB/smol-smoltalk": "Apache-2.0",
    "abisee/cnn_dailymail": "Apache-2.0",
    "databricks/databricks-dolly-15k": "CC BY-SA 3.0",
    "knkarthick/dialogsum": "CC BY-NC-SA 4.0",
    "mteb/banking77": "CC BY 4.0",
    "openai/gsm8k": "MIT",
    "rajpurkar/squad": "CC BY-SA 4.0",
    "rajpurkar/squad_v2": "CC BY-SA 4.0",
    "vicgalle/alpaca-gpt4": "CC BY-NC 4.0",
}


def _hub_id(source: str) -> str:
    return name["id"] if (name := HUB_NAME.fullmatch(source)) else ""


def _facts(folder: Path) -> Manifest:
    """A pretrained model has no manifest; its run says as much."""
    if manifest := read_manifest(result_of(folder)):
        return manifest
    if not (folder / CONFIG_FILE).exists():
        return Manifest(task="")
    paths = yaml.safe_load((folder / CONFIG_FILE).read_bytes())["data"]["path"]
    sources = [without_secrets(path) if is_remote(path) else Path(path).name for path in paths]
    losses = [row["val_loss"] for row in read_metrics(folder) if "val_loss" in row]
    scores = {"val_loss": min(losses)} if losses else {}
    return Manifest(task="", data={"sources": sources}, scores=scores)


def front_matter(keys: dict[str, object]) -> str:
    return f"---\n{yaml.safe_dump({key: value for key, value in keys.items() if value})}---\n\n"


def description(folder: Path, title: str, data_licence: str | None = None) -> str:
    facts, is_adapter = _facts(folder), (result_of(folder) / lora.CONFIG_FILE).exists()
    kind = "A LoRA adapter" if is_adapter else "A language model"
    kind += f" on `{facts.base_name}`" * bool(facts.base_name)
    kind += f", tuned with Graft for the task `{facts.task}`" * bool(facts.task)
    sections = {
        "Data": [
            f"- `{name}`; licence: {DATA_LICENCES.get(_hub_id(name), data_licence or 'unknown')}"
            for name in facts.data.get("sources", [])
        ],
        "Scores": [f"- {name}: {value:.3f}" for name, value in facts.scores.items()],
    }
    listed = (f"## {name}\n\n" + "\n".join(lines) for name, lines in sections.items() if lines)
    return "\n\n".join([f"# {title}", f"{kind}.", *listed]) + "\n\n"


def model_card(folder: Path, repo_id: str, data_licence: str | None) -> str:
    facts, is_adapter = _facts(folder), (result_of(folder) / lora.CONFIG_FILE).exists()
    header: dict[str, object] = {
        "tags": ["graft", *["lora"] * is_adapter],
        "pipeline_tag": "text-generation",
        "library_name": is_adapter and "peft",
        "base_model": facts.base_name.count("/") == 1 and facts.base_name,
        "datasets": list(filter(None, map(_hub_id, facts.data.get("sources", [])))),
    }
    loaded = f"{facts.base_name or 'BASE'} --adapter {repo_id}" if is_adapter else repo_id
    return (
        front_matter(header)
        + description(folder, repo_id.rpartition("/")[2], data_licence)
        + f"## Loading it\n\n```\ngraft generate {loaded} PROMPT\n```\n"
    )
