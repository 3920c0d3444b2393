"""`lit_sft chat`: a conversation with a model, in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lit_sft.console import log, printable
from lit_sft.errors import UserError
from lit_sft.inference.assistant import Assistant
from lit_sft.models.generation import Generation


def chat(
    run: str | None = None,
    ckpt_path: str | None = None,
    system: str = "",
    max_new_tokens: int | None = None,
    precision: str | None = None,
    model: str | None = None,
    adapter: str | list[str] | None = None,
    json_schema: dict | str | None = None,
    choices: list | None = None,
) -> None:
    """Talk to a model. Each line is a turn. /clear forgets the earlier turns, and /exit ends.

    Args:
        run: The run's folder. By default the latest.
        ckpt_path: Use this checkpoint (best, last or a file), and not the run's final weights.
        system: The system prompt.
        max_new_tokens: The most tokens in an answer. By default the run's.
        precision: 32-true, bf16-mixed or 16-mixed.
        model: Use a base model or an exported model, instead of a run.
        adapter: A PEFT adapter. By default it is applied to the base model that it names.
        json_schema: Each answer is JSON that fits this schema or file. By default the run's.
        choices: Each answer is one of these, as in [good, bad]. By default the run's.
    """
    if isinstance(adapter, list):
        raise UserError("chat takes one adapter. `serve --adapter NAME=PATH` takes several.")
    given = {"max_new_tokens": max_new_tokens, "json_schema": json_schema, "choices": choices}
    decoding: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    Generation(**decoding)  # refuses a wrong setting before the model is loaded
    assistant = Assistant(
        run, ckpt_path=ckpt_path, precision=precision, model=model, adapter=adapter
    )
    history: list[tuple[str, str]] = []
    for line in _lines():
        if line == "/exit":
            return
        if line == "/clear":
            history = []
        elif line:
            screen = _Screen()
            answer = assistant.generate(
                line,
                history=history,
                system=system,
                on_text=screen.show_answer,
                on_reasoning=screen.show_reasoning,
                **decoding,
            )
            history.append((line, answer))
            screen.show_answer("\n")


class _Screen:
    """Prints reasoning to stderr, so that a pipe receives only the answers."""

    is_reasoning = False

    def show_reasoning(self, text: str) -> None:
        self.is_reasoning = True
        print(printable(text), end="", file=sys.stderr, flush=True)

    def show_answer(self, text: str) -> None:
        if self.is_reasoning:
            self.is_reasoning = False
            print("\n", file=sys.stderr, flush=True)
        print(printable(text), end="", flush=True)


def _lines() -> Iterator[str]:
    terminal = sys.stdin.isatty()
    if terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing, and lines of any length)
        log.info("/clear forgets the earlier turns. /exit or Ctrl-D ends.")
    try:
        while True:
            yield input("> " if terminal else "").strip().encode().decode("utf-8-sig")
    except EOFError:
        return
    except UnicodeError as error:
        raise UserError("The input is not UTF-8. Convert it, for example with iconv.") from error
