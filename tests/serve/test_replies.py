from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from swift.llm.infer.messages import Piece
from swift.llm.infer.parsing.reply import Reply
from swift.serve.replies import ChatReplies


class PlainText:
    def __init__(self, prompt, grammar):
        pass

    def feed(self, text, is_last):
        return Reply(content=text)


def test_the_openai_client_assembles_choices_whichever_answers_first():
    replies, client = ChatReplies("m", False, PlainText, None), ChatCompletionStreamState()
    replies.prompts = [None]
    for index, text, reason in (2, "c", None), (0, "a", "stop"), (2, "C", "stop"), (1, "b", "stop"):
        for delta in replies.deltas(index, Piece(text, (), reason)):
            client.handle_chunk(ChatCompletionChunk(**replies.chunk([delta])))
    assert [choice.message.content for choice in client.get_final_completion().choices] == ["a", "b", "cC"]
