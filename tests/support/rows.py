"""Ways to look at prepared rows."""

import json

from toy_models import chat, toy_tokenizer

from swift.config.train import TrainArguments
from swift.llm.data.chat.labels import marked_pieces
from swift.llm.data.settings import DataSettings

TOKENIZER = toy_tokenizer("chatml")
GOOD = json.dumps(chat("Q", "A")).encode()


def arguments(*dataset, **flags):
    return TrainArguments(model="toy", dataset=dataset, **flags).settings(DataSettings)


def numbered(size):
    return [chat(f"Q{number}", f"A{number}") for number in range(size)]


def lines(store):
    return [int(row.source.rpartition(":")[2]) for row in store]


def text(row, tokenizer=TOKENIZER):
    return "".join(piece for piece, _ in marked_pieces(row, tokenizer))


def trained(row, tokenizer=TOKENIZER):
    return [piece for piece, is_trained in marked_pieces(row, tokenizer) if is_trained]
