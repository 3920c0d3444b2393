"""The commands, and what `--help` says of each: the usual options, and an example.

The help is written out here so that it needs no slow import. `--help_all` comes from the parser.
"""

import textwrap
from dataclasses import dataclass

_WIDTH = 100


@dataclass(frozen=True)
class Command:
    summary: str
    function: str  # MODULE:NAME in lit_sft.cli
    options: dict[str, str]  # each as it is typed, and what it does
    example: str  # its arguments
    positional: str = ""


_DATA = {
    "--config NAME": "A YAML file, or a bundled one such as demo, qlora, zero2 or dpo. Repeatable.",
    "--model.name_or_path MODEL": "A model's folder or hub name.",
    "--data.train SOURCE": "A file, a folder or a hub data set, or a list of them.",
    "--data.columns MAPPING": "The column of each field, as in '{input: text, output: title}'.",
    "--data.instruction TEXT": "An instruction to put before every record's text.",
}
_TRAINING = _DATA | {
    "--data.val SOURCE": "What to score during training. By default a tenth of data.train.",
    "--data.test SOURCE": "What `test` will score.",
    "--model.learning_rate RATE": "By default from the model's width.",
    "--model.lora.rank N": "The adapter's rank. `--config full` trains the entire model instead.",
    "--model.metrics NAMES": "Beside ROUGE and BLEU: classification, exact-match, json-match.",
    "--data.global_batch_size N": "Records in a step. By default from the number of records.",
    "--trainer.max_epochs N": "By default enough for about 100 steps, from 2 to 4.",
    "--trainer.devices N": "How many GPUs to use. By default all.",
    "--trainer.logger NAME": "wandb, mlflow, swanlab or csv, beside TensorBoard.",
    "--run DIR": "The run's folder. By default a new one in logs/.",
    "--ckpt_path last": "Resume a run that has stopped.",
    "--print_config": "Print all settings as YAML, and exit.",
}
_RUN = {
    "--run DIR": "The run. By default the latest.",
    "--ckpt_path best": "best, last or a file, in place of the run's final weights.",
}
_GENERATING = {
    "--base": "Use the untuned model, to see what tuning has gained.",
    "--model.generation.max_new_tokens N": "The limit on an answer's length.",
    "--model.generation.choices LIST": "Each answer is one of these, as in '[good, bad]'.",
    "--trainer.devices N": "How many GPUs to use.",
}
_METRICS = {"--model.metrics NAMES": _TRAINING["--model.metrics NAMES"]}
_SERVED = _RUN | {
    "--model MODEL": "A base model or an export, in place of a run.",
    "--adapter DIR": "A PEFT adapter.",
}
_JSON = {"--json": "Print JSON in place of tables."}
_SMALL_JOB = "--model.name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --data.train tickets.jsonl"

COMMANDS = {
    "fit": Command("Train an adapter, or the entire model.", "fit:fit", _TRAINING, _SMALL_JOB),
    "tune": Command(
        "Try five learning rates, and finish the run with the best.",
        "tune:tune",
        _TRAINING | {"--model.learning_rate RATE": "The middle of the rates. By default fit's."},
        _SMALL_JOB,
    ),
    "validate": Command(
        "Generate and score on the validation data.",
        "evaluate:evaluate",
        _RUN | {"--data.val SOURCE": "By default the run's."} | _METRICS | _GENERATING,
        "--ckpt_path best",
    ),
    "test": Command(
        "Generate and score on the test data.",
        "evaluate:evaluate",
        _RUN
        | {"--data.test SOURCE": "By default the run's."}
        | {"--data.forgetting true": "Also measure how far the model has moved from its base."}
        | _METRICS
        | _GENERATING,
        "--data.test tickets-test.jsonl --model.metrics classification",
    ),
    "predict": Command(
        "Generate answers for new records.",
        "evaluate:evaluate",
        _RUN | {"--data.predict SOURCE": "The records, which need no answers."} | _GENERATING,
        "--data.predict new-tickets.jsonl",
    ),
    "score": Command(
        "Score a file of predictions, with the fields `predict` and `label`.",
        "score:score",
        {"--metrics NAMES": _TRAINING["--model.metrics NAMES"]},
        "generated_predictions.jsonl --metrics classification",
        positional="FILE",
    ),
    "compare": Command(
        "Put runs or results side by side, and tell real differences from noise.",
        "compare:compare",
        {"--html FILE": "Also write a page with the curves and the predictions."} | _JSON,
        "logs/first logs/second --html comparison.html",
        positional="PATH [PATH ...]",
    ),
    "runs": Command(
        "List the runs in a folder. By default, those that were started from this one.",
        "runs:runs",
        _JSON,
        "logs",
        positional="[FOLDER]",
    ),
    "check": Command(
        "Report on the data that fit would read. It takes fit's options.",
        "check:check",
        _DATA | {"--dump FILE": "Write each training sequence to this file."} | _JSON,
        _SMALL_JOB,
    ),
    "plan": Command(
        "Estimate each strategy, and find the best layout. It takes fit's options.",
        "plan.command:plan",
        _DATA
        | {"--trainer.devices N": "GPUs on each machine."}
        | {"--trainer.num_nodes N": "The number of machines."}
        | {"--device_memory GB": "The memory of one GPU. By default this machine's."}
        | {"--link_speed GB/S": "What a GPU sends within its machine. doctor measures it."}
        | {"--network_speed GB/S": "What a machine sends to the others. doctor measures it."}
        | _JSON,
        "--config baichuan2_13b --trainer.devices 8 --device_memory 80",
    ),
    "doctor": Command(
        "Check this machine: driver, kernels, links and each strategy.",
        "doctor.command:doctor",
        {
            "--devices N": "By default all GPUs, or two processes on the CPU.",
            "--strategies NAMES": "Those to try, separated by commas. By default all.",
            "--num_nodes N": "Also time the network. Run this on each machine, as for fit.",
        },
        "--strategies ddp,zero2",
    ),
    "prepare": Command(
        "Build the reference experiment's data, from CSL, LCSTS and XL-Sum.",
        "prepare:prepare",
        {
            "--out DIR": "The folder for train.json and test.json. By default data/.",
            "--corpora NAMES": "Some of csl, lcsts and xlsum, separated by commas.",
            "--train_size N": "Records to train on. By default 80,000.",
            "--test_size N": "Records to test on. By default 1,000.",
        },
        "--corpora csl --train_size 2000",
    ),
    "migrate": Command(
        "Turn a LLaMA-Factory command or YAML into a config.",
        "migrate:migrate",
        {"--devices N": "How many GPUs it ran on in all, if the file does not say."},
        "train_lora.yaml > config.yaml",
        positional="FILE",
    ),
    "export": Command(
        "Write a run as a standalone model.",
        "export:export",
        {"--out DIR": "A new or empty folder."}
        | _RUN
        | {"--format NAME": "merged, the default; or for Baichuan2, llama or gguf."}
        | {"--dtype NAME": "bf16, fp16, fp32 or q8_0. By default the base model's."},
        "--out exported",
    ),
    "chat": Command(
        "Talk to a run's model, or to any other.",
        "chat:chat",
        _SERVED | {"--system TEXT": "The system text."},
        "--run logs/first",
    ),
    "serve": Command(
        "Serve a model through OpenAI's API.",
        "serve:serve",
        _SERVED
        | {
            "--adapter DIR": "A PEFT adapter. Repeat it as NAME=DIR to serve several.",
            "--host ADDRESS": "Where to listen. The default accepts only this machine.",
            "--port N": "By default 8000.",
            "--api_key KEY": "The key that clients must send. By default LIT_SFT_API_KEY.",
        },
        "--run logs/first --port 8000",
    ),
}


def overview() -> str:
    return (
        "usage: lit_sft COMMAND [options]\n\n"
        "Fine-tune Baichuan2 and other causal LMs, with LoRA or in full.\n\n"
        f"{_two_columns({name: command.summary for name, command in COMMANDS.items()})}\n\n"
        "`lit_sft COMMAND --help` shows its usual options. To try it: lit_sft fit --config demo"
    )


def usual_help(name: str) -> str:
    command = COMMANDS[name]
    usage = " ".join(filter(None, ["usage: lit_sft", name, command.positional, "[options]"]))
    options = _two_columns(command.options | {"--help_all": "List every option."})
    return (
        f"{usage}\n\n{command.summary}\n\n{options}\n\nExample:\n  lit_sft {name} {command.example}"
    )


def _two_columns(rows: dict[str, str]) -> str:
    indent = max(map(len, rows)) + 4
    return "\n".join(
        textwrap.fill(
            text, _WIDTH, initial_indent=f"  {name}".ljust(indent), subsequent_indent=" " * indent
        )
        for name, text in rows.items()
    )
