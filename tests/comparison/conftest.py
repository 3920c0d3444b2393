import json

import pytest

from lit_sft.__main__ import dispatch
from lit_sft.metrics.collection import make_metrics
from lit_sft.metrics.scoring import Scorer


@pytest.fixture
def write_results(tmp_path, in_tmp_path):
    """Writes a folder of results in the working folder, from pairs and their losses."""

    def write(name, pairs, losses=None, metrics="exact-match", fields=None):
        """`fields` gives a line's other fields, from its number."""
        scoring = Scorer(make_metrics(metrics), dict(enumerate(pairs)))
        losses = losses or [1.0] * len(pairs)
        lines = [
            {"input": f"about {reference}", "label": reference, "predict": text}
            | (fields(index) if fields else {})
            | {"scores": scoring.of([index]) | {"loss": losses[index], "tokens": len(reference)}}
            for index, (text, reference) in enumerate(pairs)
        ]
        tokens = [len(reference) for _, reference in pairs]
        loss = sum(map(float.__mul__, losses, tokens)) / sum(tokens)
        results = {f"predict_{key}": v for key, v in (scoring.total | {"loss": loss}).items()}
        folder = tmp_path / name
        folder.mkdir()
        (folder / "generated_predictions.jsonl").write_text("\n".join(map(json.dumps, lines)))
        (folder / "predict_results.json").write_text(
            json.dumps(
                results
                | {
                    "scores_field": "scores",
                    "higher_is_better": scoring.higher_is_better,
                    "metrics": metrics,
                }
            )
        )
        return folder

    return write


@pytest.fixture
def compare(capsys, logged):
    def as_json(*arguments):
        capsys.readouterr()
        dispatch(["compare", "--json", *map(str, arguments)])
        return json.loads(capsys.readouterr().out)

    return as_json
