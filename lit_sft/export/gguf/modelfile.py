"""The Modelfile from which Ollama makes a model."""

import json
from pathlib import Path
from string import Template

from lit_sft import files
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.records.record import Message, Role
from lit_sft.export.gguf import MODEL_FILE
from lit_sft.storage.run.settings import RunSettings

_MARK = "LitSftText"
_GO_TEMPLATE = Template(
    "{{ if .System }}$before_system{{ .System }}$after_system{{ else }}$start{{ end }}"
    "{{ range .Messages }}"
    '{{ if eq .Role "user" }}{{ .Content }}'
    '{{ else if eq .Role "assistant" }}$after_question{{ .Content }}$after_answer{{ end }}'
    "{{ end }}$end"
)


def write(form: ChatFormat, settings: RunSettings, context: int, out: Path) -> None:
    generation = settings.generation
    # Each is given, since Ollama's defaults sample and penalise.
    parameters = {
        "temperature": generation.temperature if generation.do_sample else 0,
        "top_k": generation.top_k,
        "top_p": generation.top_p,
        "repeat_penalty": generation.repetition_penalty,
        "repeat_last_n": -1,
        "num_predict": generation.token_limit,
        "num_ctx": context,
    }
    lines = [f"FROM ./{MODEL_FILE}", f'TEMPLATE """{_template(form, settings.thinks)}"""']
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    files.write(out / "Modelfile", "\n".join(lines) + "\n")


def _template(form: ChatFormat, thinks: bool) -> str:
    """Ollama's templates are Go's. This one writes what ours writes around each message's text."""

    def around(*roles: Role) -> list[str]:
        messages = [Message(role, _MARK) for role in roles]
        return list(map(_literal, form.template.render(messages, thinking=thinks).split(_MARK)))

    before_system, after_system, _ = around("system", "user")
    start, after_question, after_answer, end = around("user", "assistant", "user")
    return _GO_TEMPLATE.substitute(
        before_system=before_system,
        after_system=after_system,
        start=start,
        after_question=after_question,
        after_answer=after_answer,
        end=end,
    )


def _literal(text: str) -> str:
    """As a Go string, so that no text can end the template or be read as a part of it."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""
