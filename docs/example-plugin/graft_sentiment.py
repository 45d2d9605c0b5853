"""A Graft task: is a review positive or negative?"""

from collections.abc import Mapping, Sequence

from adapters.tasks import Example, Fields, Input, Sampling, Task


class Sentiment(Task):
    columns = {"review": ("review", "text"), "label": ("label", "sentiment")}
    inputs = (Input("review", "Review", lines=4),)
    sampling = Sampling(temperature=0, max_new_tokens=10)
    phrasings = ("{review}", "Good or bad? {review}")

    def prompt(self, inputs: Mapping[str, str]) -> str:
        return f"{inputs['review']}\n\nPositive or negative?"

    def parse(self, text: str) -> dict[str, str]:
        return {"review": text.removesuffix("Positive or negative?").strip()}

    def example(self, fields: Fields) -> Example:
        review = fields.text("review")
        return Example(self.ask(review=review), fields.texts("label"), passage=review)

    def score(self, answer: str, references: Sequence[str]) -> dict[str, float]:
        return {"accuracy": 100.0 * (answer.lower() == references[0].lower())}
