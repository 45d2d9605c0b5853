"""The page's pieces of HTML. Every text that comes from a user, a model or a file is escaped."""

import json
from collections.abc import Sequence
from html import escape
from typing import Any

from adapters.answering.assistant import ServedModel
from adapters.answering.catalog import Catalog
from adapters.tasks import Source
from gpt.chat.calls import read_calls
from serve.page.answering import Turn

CURVE_WIDTH, CURVE_HEIGHT = 300, 90


def _reply(turn: Turn) -> str:
    """The answer, after each call and result that led to it."""
    lines = []
    for role, content in (*turn.steps, ("assistant", turn.answer)):
        text, calls = read_calls(content) if turn.steps or content.endswith("}") else (content, [])
        if role == "tool":
            lines.append(f"<samp>{escape(content)}</samp>")
            continue
        lines.append(escape(text if calls else content))
        for name, arguments in calls:
            call = f"{name} {json.dumps(arguments, ensure_ascii=False)}"
            lines.append(f"<kbd>{escape(call)}</kbd>")
    return "\n".join(filter(None, lines))


def chat(turns: Sequence[Turn]) -> list[dict[str, str]]:
    """Even without Markdown, Gradio shows a message as HTML."""
    return [
        {"role": role, "content": content}
        for turn in turns
        for role, content in (("user", escape(turn.question)), ("assistant", _reply(turn)))
    ]


def status(turn: Turn) -> str:
    who = f"<b>{escape(turn.name)}</b>"
    if route := turn.route:
        confidence = f"{route.confidence:.0%}"
        who += (
            f" (auto was unsure: {confidence})"
            if route.is_fallback
            else f" (auto: {confidence} sure)"
        )
    speed = [f"{turn.tokens} tokens", f"{turn.tokens_per_second:.0f} tokens/s"] * bool(turn.tokens)
    return f"<p class=aside>{' · '.join([who, *speed, *map(escape, turn.remarks)])}</p>"


def _source(number: int, source: Source) -> str:
    use = "cited" if source.is_cited else "read" if source.was_read else "also found"
    title = f"[{number}] {escape(source.source)} <span class=aside>{use}</span>"
    body = f"<summary>{title}</summary><p>{escape(source.text)}</p>"
    return f"<details class=source {'open' * source.is_cited}>{body}</details>"


def sources(turn: Turn) -> str:
    return "".join(_source(number, source) for number, source in enumerate(turn.sources, 1))


def _grid(cards: Sequence[str]) -> str:
    return f"<div class=cards>{''.join(f'<div class=card>{card}</div>' for card in cards)}</div>"


def comparison(turns: Sequence[Turn]) -> str:
    return _grid([f"{status(turn)}<p class=reply>{_reply(turn)}</p>" for turn in turns])


def _curve(rows: Sequence[dict[str, Any]]) -> str:
    series = {
        key: [(float(row["tokens"]), float(row[key])) for row in rows if key in row]
        for key in ("loss", "val_loss")
    }
    if len(series["loss"]) < 2:
        return ""
    losses = [loss for points in series.values() for _, loss in points]
    low, high, end = min(losses), max(losses), series["loss"][-1][0]

    def place(tokens: float, loss: float) -> tuple[float, float]:
        height = (high - loss) / (high - low or 1)
        x, y = 4 + tokens / end * (CURVE_WIDTH - 8), 4 + height * (CURVE_HEIGHT - 8)
        return round(x, 1), round(y, 1)

    thinned = series["loss"][:: 1 + len(series["loss"]) // CURVE_WIDTH]
    line = " ".join("{},{}".format(*place(*point)) for point in thinned)
    dots = "".join('<circle r=3 cx={} cy="{}"/>'.format(*place(*p)) for p in series["val_loss"])
    return (
        f'<svg viewBox="0 0 {CURVE_WIDTH} {CURVE_HEIGHT}" role=img aria-label="loss curve">'
        f'<polyline points="{line}"/>{dots}</svg>'
        f"<p class=aside>Loss between {high:.2f} and {low:.2f} over {end:,.0f} tokens; "
        "dots are validation.</p>"
    )


def _card(name: str, served: ServedModel, rows: Sequence[dict[str, Any]]) -> str:
    facts: dict[str, object] = {"task": "continues text"}
    if manifest := served.manifest:
        facts = {
            "task": manifest.task,
            "rank": served.adapter and served.adapter.rank,
            "data": ", ".join(manifest.data.get("sources", ())),
            "examples": manifest.data.get("examples"),
        } | {score.replace("_", " "): f"{value:.3f}" for score, value in manifest.scores.items()}
    listed = (f"<dt>{escape(k)}</dt><dd>{escape(str(v))}</dd>" for k, v in facts.items() if v)
    return f"<h3>{escape(name)}</h3><dl>{''.join(listed)}</dl>{_curve(rows)}"


def cards(catalog: Catalog) -> str:
    def card(name: str) -> str:
        try:
            return _card(name, catalog.models[name], catalog.curves.get(name, ()))
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
            return f"<h3>{escape(name)}</h3><p class=aside>Its record cannot be read.</p>"

    return _grid([card(name) for name in catalog.names[1:]])
