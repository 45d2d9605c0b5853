"""The demo's data: text that comes with Python, and three tasks small enough for a toy to learn."""

import importlib
import inspect
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from gpt.storage.outputs import check_output, write_output

MODULES = (
    "argparse collections datetime decimal email.message json logging pathlib statistics threading"
)
NAMES = ["Ada", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gus", "Hana"]
CITIES = ["Oslo", "Lima", "Cairo", "Paris", "Tokyo", "Delhi"]
DRINKS = ["tea", "milk", "juice", "water", "coffee", "lemonade"]
PETS = ["cat", "dog", "fish", "horse", "rabbit", "parrot"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
OPPOSITES = {
    "hot": "cold",
    "big": "small",
    "fast": "slow",
    "wet": "dry",
    "up": "down",
    "old": "new",
}
SOUNDS = {
    "cat": "meow",
    "dog": "woof",
    "cow": "moo",
    "duck": "quack",
    "sheep": "baa",
    "owl": "hoot",
}

RECORDS = 3000
SAMPLES = {
    "instruction": ["What is the opposite of hot?", "Name the day after Friday."],
    "qa": ["Ben lives in Oslo, has a cat and drinks milk. Which pet?"],
    "summarization": ["Ada: Hello. I want tea.\nWaiter: Sure."],
}

Record = dict[str, str]


def python_documents() -> Iterator[str]:
    """The language reference's topics and some standard-library docstrings, as plain ASCII."""
    texts = set(topics.values())
    for module in map(importlib.import_module, MODULES.split()):
        for name, member in vars(module).items():
            if not name.startswith("_") and (inspect.isclass(member) or inspect.isfunction(member)):
                texts.add(inspect.getdoc(member) or "")
    for text in sorted(texts):
        yield re.sub(r"([ *=+-])\1+", r"\1", text.encode("ascii", "ignore").decode())


def instruction(draw: random.Random) -> Record:
    day, word, animal = draw.randrange(7), draw.choice([*OPPOSITES]), draw.choice([*SOUNDS])
    subject, answer = draw.choice(
        [
            (f"the day after {DAYS[day]}", f"It is {DAYS[(day + 1) % 7]}."),
            (f"the opposite of {word}", f"That is {OPPOSITES[word]}."),
            (f"the sound of a {animal}", f"It says {SOUNDS[animal]}."),
        ]
    )
    opening = draw.choice(["", "Hi. ", "Hello! ", "Quick: ", "Next: ", "Hey. ", "So: ", "Well. "])
    form = draw.choice(
        ["What is {}?", "Name {}.", "Tell me {}.", "Give {}.", "Say {}.", "I need {}."]
    )
    return {"instruction": opening + form.format(subject), "output": answer}


def summarization(draw: random.Random) -> Record:
    name, drink = draw.choice(NAMES), draw.choice(DRINKS)
    greeting = draw.choice(["Hello", "Hi there", "Good day", "Evening", "Hey"])
    wish = draw.choice(["Some {}, please.", "I want {}.", "Any {} left?", "Just {} for me."])
    reply = draw.choice(["Sure.", "Coming up.", "Right away.", "Of course."])
    dialogue = f"{name}: {greeting}. {wish.format(drink)}\nWaiter: {reply}"
    return {"dialogue": dialogue, "summary": f"{name} orders {drink}."}


def qa(draw: random.Random) -> Record:
    name, city, drink, pet = map(draw.choice, (NAMES, CITIES, DRINKS, PETS))
    facts = draw.sample([f"lives in {city}", f"drinks {drink}", f"has a {pet}"], 3)
    question, answer = draw.choice(
        [("Which city?", city), ("Which drink?", drink), ("Which pet?", pet)]
    )
    return {
        "context": f"{name} {facts[0]}, {facts[1]} and {facts[2]}.",
        "question": question,
        "answer": answer,
    }


TASKS = {task.__name__: task for task in (instruction, summarization, qa)}


def toy_records(task: str, count: int) -> list[Record]:
    """Up to `count` different records, the same ones every time."""
    draw = random.Random(0)
    records = (TASKS[task](draw) for _ in range(count))
    return list({tuple(record.values()): record for record in records}.values())


def write_toy_data(folder: Path) -> None:
    records = {task: toy_records(task, RECORDS) for task in SAMPLES}
    records["python"] = [{"text": text} for text in python_documents()]
    files = {
        folder / "data" / f"{name}.jsonl": "".join(json.dumps(row) + "\n" for row in rows)
        for name, rows in records.items()
    }
    for path, text in files.items():  # the demo trains on these names, so no others will do
        check_output(path, text.__eq__, "move it away, or choose another folder")
    files[folder / "adapters" / "samples.json"] = json.dumps(SAMPLES, indent=2)
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_output(path, text, print)
