"""The classification scores, against scikit-learn."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from lit_sft.cli.score import score
from lit_sft.comparison import bootstrap
from lit_sft.metrics.classification import Confusion

CLASSES = ["bug", "Bug", "退款", "billing"]
PAIRS = st.lists(
    st.tuples(st.sampled_from([*CLASSES, "", "no idea"]), st.sampled_from(CLASSES)), min_size=1
)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")


def macro_f1(pairs):
    answers, references = zip(*pairs, strict=True)
    labels = sorted(set(references))
    return 100 * metrics.f1_score(references, answers, labels=labels, average="macro")


@given(PAIRS)
def test_the_scores_and_the_table_by_class(pairs):
    answers, references = zip(*pairs, strict=True)
    confusion = Confusion((f" {answer}\n", reference) for answer, reference in pairs)
    accuracy = 100 * metrics.accuracy_score(references, answers)
    assert confusion.scores() == pytest.approx({"accuracy": accuracy, "macro-f1": macro_f1(pairs)})

    report, labels = confusion.report(), confusion.classes
    *shares, support = metrics.precision_recall_fscore_support(references, answers, labels=labels)
    table = [list(row.values()) for row in report["classes"].values()]
    assert table == pytest.approx(np.column_stack([*(100 * s for s in shares), support]), abs=1e-4)
    matrix = metrics.confusion_matrix(references, answers, labels=labels)
    assert report["outside"]["records"] == len(pairs) - matrix.sum()
    np.fill_diagonal(matrix, 0)
    commonest = sorted(matrix[matrix > 0], reverse=True)[:10]
    assert [each["records"] for each in report["confusions"]] == commonest
    for each in report["confusions"]:
        assert (
            each["records"] == matrix[labels.index(each["reference"]), labels.index(each["answer"])]
        )


@given(PAIRS, st.randoms(use_true_random=False))
def test_a_resample_has_the_macro_f1_of_its_records(pairs, draw):
    chosen = draw.choices(range(len(pairs)), k=len(pairs))
    statistic = bootstrap.macro_f1(pairs)
    (ours,) = statistic.of_sums(statistic.terms[chosen].sum(axis=0, keepdims=True))
    assert ours == pytest.approx(macro_f1([pairs[index] for index in chosen]))


def test_score_takes_any_file_of_predictions(tmp_path, capsys):
    (tmp_path / "answers.csv").write_text(
        "label,predict\nbug,bug\nbug,退款\n退款,退款\n退款,hm\x9b\n"
    )
    score(str(tmp_path / "answers.csv"), "classification")
    printed = capsys.readouterr().out
    scores = json.loads(printed)
    assert (scores["predict_accuracy"], scores["predict_macro-f1"]) == (50, 58.3333)
    assert scores["classification"]["outside"]["commonest"] == [{"answer": "hm\x9b", "records": 1}]
    assert "\x9b" not in printed
