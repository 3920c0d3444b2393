import pytest

import lit_sft
from lit_sft.console import printable
from tests.cases import spare


@pytest.mark.parametrize("model", ["13b", spare("llama")])
def test_python_gives_the_answers_that_test_wrote(alone, model):
    one = alone(model)
    assistant = lit_sft.Assistant(one.folder / "run", device="cpu")
    for line in one.predictions("run/test"):
        pieces, record = [], (line["instruction"], line["input"])
        streamed = assistant.generate(*record, on_text=pieces.append)
        assert assistant.generate(*record) == streamed == "".join(pieces) == line["predict"]
    pieces = []
    longer = assistant.generate("rain", on_text=pieces.append, max_new_tokens=20)
    assert len(pieces) > 3
    assert "".join(pieces) == longer


def test_several_turns_from_a_pipe(cli, alone):
    run = alone("13b").folder / "run"
    assistant = lit_sft.Assistant(run, device="cpu")
    first, fresh = assistant.generate("the rain"), assistant.generate("雨")
    second = assistant.generate("雨", history=[("the rain", first)])
    assert second != fresh
    typed = "the rain\n\n雨\n/clear\n雨\n/exit\nnever read\n"
    said = cli.shell("lit_sft", "chat", "--run", run, stdin=typed, env={"CUDA_VISIBLE_DEVICES": ""})
    assert said.out == "".join(f"{printable(answer)}\n" for answer in (first, second, fresh))


def test_the_public_names_exist():
    assert [getattr(lit_sft, name).__name__ for name in lit_sft.__all__] == lit_sft.__all__
    with pytest.raises(lit_sft.UserError, match="no run"):
        lit_sft.Assistant("nowhere")
