"""A text in pieces, with a tokenizer of Llama 2's kind, which spells a rare character in bytes."""

import pytest

from lit_sft.data.chat.format import ChatFormat
from lit_sft.export import llama
from lit_sft.inference.request import Request
from lit_sft.inference.transcript import RawTranscript, Transcript
from lit_sft.models.generation import Generation
from tests import tiny


@pytest.mark.parametrize("kind", [Transcript, RawTranscript])
@pytest.mark.parametrize(("room", "wanted"), [(99, "风风雪 rain"), (7, "风风\ufffd")])
def test_characters_of_several_tokens(models, kind, room, wanted):
    own = tiny.chat_format(models["7b"])
    chat_format = ChatFormat(
        llama.tokenizer(own.tokenizer, own.template.source), own.template.source
    )
    request = Request(
        tiny.sample(chat_format.tokens.ids("at 云云云"), []), Generation(), max_tokens=room
    )
    pieces = []
    transcript = kind(chat_format, request, pieces.append)
    for token in chat_format.tokens.ids("风风雪 rain"):
        request.add_token(token)
    assert transcript.finish().text == "".join(piece.text for piece in pieces) == wanted
    assert pieces[0].text == "风"
