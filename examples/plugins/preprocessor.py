"""A data set named `tickets`, whose rows are rewritten as they are read."""

import json
from pathlib import Path

from swift.dataset import DatasetMeta, ResponsePreprocessor, register_dataset


class Tickets(ResponsePreprocessor):
    def preprocess(self, row):
        if not row["team"]:
            return None
        query = f"Which team should get this ticket? Answer in JSON.\n{row['ticket']}"
        return super().preprocess({"query": query, "response": json.dumps({"team": row["team"]})})


path = Path(__file__).parents[1] / "data" / "tickets.csv"
register_dataset(DatasetMeta(dataset_name="tickets", dataset_path=str(path), preprocess_func=Tickets()))
