import html
import logging
import re
import warnings

import pytest
from lightning.fabric.utilities.warnings import PossibleUserWarning
from tensorboard.plugin_util import markdown_to_safe_html

from lit_sft.console import as_code, log, out, print_table
from tests import memo

MARKUP = "# a *b* <b>c</b> [red]d[/e] :smile:\n```\n![f](g)"


def test_tensorboard_shows_text_as_it_is():
    page = markdown_to_safe_html(as_code(MARKUP))
    assert set(re.findall(r"<(\w+)", page)) == {"pre", "code"}
    assert MARKUP in html.unescape(page)


def test_so_does_a_table():
    with out.capture() as shown:
        print_table("title", ["\x1b[2J"], [[MARKUP]])
    assert all(line in shown.get() for line in (*MARKUP.splitlines(), r"\x1b[2J"))


def test_any_message_of_the_log_and_any_line_is_escaped(logged):
    log.warning("reading %s", "test-\x1b[31m.jsonl")
    with out.capture() as shown:
        out.print("test-\x1b[31m.jsonl")
    assert logged.messages == [r"reading test-\x1b[31m.jsonl"]
    assert shown.get().strip() == r"test-\x1b[31m.jsonl"


def _warn_as_libraries_do():
    for _ in range(2):
        logging.getLogger("huggingface_hub.utils._http").warning("Rate limited. Waiting %ss", 9)
        logging.getLogger("transformers.tokenization_utils_tokenizers").warning("A bad regex\x1b")
        logging.getLogger("DeepSpeed").warning("Setting accelerator to CPU.")
        logging.getLogger("DeepSpeed").warning("3 pytorch allocator cache flushes")
        with warnings.catch_warnings():  # which makes Python forget what it has shown
            warnings.warn("Found missing adapter keys", stacklevel=1)
            warnings.warn("This is deprecated", FutureWarning, stacklevel=1)
            warnings.warn("The loader has few workers", PossibleUserWarning, stacklevel=1)


def test_library_warnings_are_shown_once_and_without_the_noise(cli):
    result = cli.call(_warn_as_libraries_do, ranks=2)
    assert result.out == ""
    assert result.err.splitlines() == [
        "huggingface_hub: Rate limited. Waiting 9s",
        r"transformers: A bad regex\x1b",
        "DeepSpeed: 3 pytorch allocator cache flushes",
        "UserWarning: Found missing adapter keys",
    ]


@pytest.mark.e2e
@pytest.mark.parametrize("strategy", ["zero3", "fsdp"])
def test_a_healthy_run_shows_no_library_warning(cli, job, strategy):
    fit = ("fit", "--config", strategy, *job("llama"), "--trainer.max_steps=1")
    # In new processes, which have shown nothing yet, and which compute everything
    result = cli(*fit, ranks=2, before=memo.disable)
    assert not re.findall(
        r"(?m)^(?:\w*Warning|torch|DeepSpeed|lightning|transformers): .*", result.text
    )
