import gzip
import io
import json
import tarfile
from collections import Counter

from tests import hub, tiny


def lines(prefix, count, text, headline, **more):
    rows = (
        {text: f"{prefix} 正文 {n}", headline: f"{prefix} 标题 {n}", **more} for n in range(count)
    )
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def corpora(root):
    """The hub's layouts. LCSTS repeats itself and CSL, and has a record with no headline."""
    lcsts = lines("lcsts", 40, "text", "summary") * 2 + lines("csl", 10, "text", "summary")
    content = {
        "neuclir/csl/data/csl.jsonl.gz": gzip.compress(lines("csl", 40, "abstract", "title")),
        "hugcyp/LCSTS/train.jsonl": lcsts + b'{"text": "a", "summary": ""}\n',
    }
    for language in ("chinese_simplified", "english"):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:bz2") as archive:
            for split in ("test", "train"):
                rows = lines(f"{language} {split}", 20, "text", "title", summary="no headline")
                member = tarfile.TarInfo(f"./{language}_{split}.jsonl")
                member.size = len(rows)
                archive.addfile(member, io.BytesIO(rows))
        content[f"csebuetnlp/xlsum/data/{language}_XLSum_v2.0.tar.bz2"] = buffer.getvalue()
    for name, value in content.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(value)
    return root


def test_from_the_hub_and_from_copies_then_scores_by_source(cli, job):
    root, sizes = corpora(cli.folder / "hub"), ("--train_size=60", "--test_size=9")
    with hub.serve(root) as (address, _):
        env = hub.environment(address, cli.folder / "home")
        said = cli.shell("lit_sft", "prepare", *sizes, env=env).text
    assert "91 records, of which 1 lack" in said
    assert "CC BY-NC-SA" in said
    train, test = (cli.json(f"data/{split}.json") for split in ("train", "test"))
    assert (len(train), len(test), len({row["input"] for row in train + test})) == (60, 9, 69)
    assert all(20 <= n <= 26 for n in Counter(row["source"] for row in train + test).values())
    assert all(row["output"] == row["input"].replace("正文", "标题") for row in train)
    assert not any(" test " in row["input"] for row in train)

    copies = [f"--{name}={root}" for name in ("csl", "lcsts", "xlsum")]
    cli("prepare", *sizes, *copies, "--out=again")
    cli("prepare", *sizes, *copies, "--out=other", "--seed=1")
    assert cli.json("again/train.json") == train != cli.json("other/train.json")
    assert "exists" in cli.refuses("prepare", *sizes, *copies)
    assert "hold 120 different texts" in cli.refuses("prepare", *copies, "--out=more")
    assert "a folder with" in cli.refuses("prepare", *copies, "--csl=nowhere", "--out=more")

    cli("test", "--base", *job(), "--data.test=data/test.json", "--run=run")
    by_source = cli.json("run/test-base/predict_results.json")["by_source"]
    assert {name: s["predict_samples"] for name, s in by_source.items()} == Counter(
        row["source"] for row in test
    )
    for name, scores in by_source.items():
        own = [line for line in cli.predictions("run/test-base") if line["source"] == name]
        wanted = json.loads(cli("score", tiny.write(cli.folder / "own.json", own)).out)
        assert wanted.items() < scores.items()


def test_csls_own_tsv(cli, reference):
    sample = reference / "csl/raw-sample.tsv"
    cli("prepare", "--corpora=csl", "--csl", sample, "--train_size=40", "--test_size=10")
    rows = cli.json("data/train.json") + cli.json("data/test.json")
    wanted = {
        tuple(map(str.strip, line.split("\t")[1:]))
        for line in sample.read_text("utf-8").splitlines()
    }
    assert {(row["input"], row["output"]) for row in rows} == wanted
    real = json.loads((reference / "csl/train.json").read_bytes())[0]
    assert (rows[0]["instruction"], rows[0].keys()) == (real["instruction"], real.keys())
