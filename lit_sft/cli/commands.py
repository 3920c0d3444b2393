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
    options: dict[str, str]  # each option as it is typed, and what it does
    example: str  # the arguments of an example
    positional: str = ""


_DATA = {
    "--config NAME": "A YAML file, or a bundled one such as demo, qlora or dpo. Repeatable.",
    "--model.name_or_path MODEL": "A folder or a Hugging Face name. By default Baichuan2-13B-Chat.",
    "--data.train SOURCE": "The training data: a file, a folder, a hub data set, or a list.",
    "--data.columns MAPPING": "Which columns to read, as in '{input: text, output: title}'.",
    "--data.instruction TEXT": "An instruction to put before every record's text.",
}
_TRAINING = _DATA | {
    "--data.val SOURCE": "The validation data. By default a tenth of the training data.",
    "--data.test SOURCE": "The test data, which `lit_sft test` scores afterwards.",
    "--model.learning_rate RATE": "By default chosen from the model's hidden size.",
    "--model.lora.rank N": "By default 8. With `--config full`, all weights train instead.",
    "--model.metrics NAMES": "Metrics to add to ROUGE and BLEU, such as classification, "
    "exact-match or json-match.",
    "--data.global_batch_size N": "Records in one optimizer step. By default chosen from the data.",
    "--trainer.max_epochs N": "By default 2 to 4 epochs: more for less data.",
    "--trainer.devices N": "How many GPUs to use. By default all.",
    "--trainer.logger NAME": "Log to wandb, mlflow, swanlab or csv, as well as TensorBoard.",
    "--run DIR": "The output folder. By default a new one in logs/.",
    "--ckpt_path last": "Resume the latest run, or the one that --run names.",
    "--print_config": "Print all settings as YAML, and exit.",
}
_RUN = {
    "--run DIR": "The folder that fit wrote. By default the latest run.",
    "--ckpt_path NAME": "A checkpoint: best, last or a file. By default the final weights.",
}
_GENERATING = {
    "--base": "Use the untuned base model, as a baseline.",
    "--model.generation.max_new_tokens N": "The most tokens in an answer.",
    "--model.generation.choices LIST": "Allow only these answers, as in '[good, bad]'.",
    "--trainer.devices N": "How many GPUs to use.",
}
_METRICS = {"--model.metrics NAMES": _TRAINING["--model.metrics NAMES"]}
_SERVED = _RUN | {
    "--model MODEL": "Use a base model or an exported model, instead of a run.",
    "--adapter PATH": "Use a LoRA adapter in PEFT's format, instead of a run.",
}
_JSON = {"--json": "Print JSON instead of tables."}
_SMALL_JOB = "--model.name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --data.train tickets.jsonl"

COMMANDS = {
    "fit": Command("Fine-tune a model, with LoRA or in full.", "fit:fit", _TRAINING, _SMALL_JOB),
    "tune": Command(
        "Try five learning rates, and finish the run with the best.",
        "tune:tune",
        _TRAINING
        | {"--model.learning_rate RATE": "The middle of the five rates. By default as in fit."},
        _SMALL_JOB,
    ),
    "validate": Command(
        "Generate answers for the validation data, and score them.",
        "evaluate:evaluate",
        _RUN
        | {"--data.val SOURCE": "The data to score. By default the run's."}
        | _METRICS
        | _GENERATING,
        "--ckpt_path best",
    ),
    "test": Command(
        "Generate answers for the test data, and score them.",
        "evaluate:evaluate",
        _RUN
        | {"--data.test SOURCE": "The data to score. By default the run's."}
        | {"--data.forgetting true": "Also measure how much the model has changed on general text."}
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
        "Score a file of predictions that has the fields `predict` and `label`.",
        "score:score",
        {"--metrics NAMES": _TRAINING["--model.metrics NAMES"]},
        "generated_predictions.jsonl --metrics classification",
        positional="FILE",
    ),
    "compare": Command(
        "Compare the scores of runs, and tell real differences from noise.",
        "compare:compare",
        {"--html FILE": "Also write a web page with the loss curves and the predictions."} | _JSON,
        "logs/first logs/second --html comparison.html",
        positional="PATH [PATH ...]",
    ),
    "runs": Command(
        "List the runs in a folder. By default, those started from the working folder.",
        "runs:runs",
        _JSON,
        "logs",
        positional="[FOLDER]",
    ),
    "check": Command(
        "Check the data and show its statistics, without training. Takes fit's options.",
        "check:check",
        _DATA | {"--dump FILE": "Write the tokens of each training sequence to this file."} | _JSON,
        _SMALL_JOB,
    ),
    "plan": Command(
        "Estimate memory and time, and find the best way to use the GPUs. Takes fit's options.",
        "plan.command:plan",
        _DATA
        | {"--trainer.devices N": "GPUs on each machine."}
        | {"--trainer.num_nodes N": "The number of machines."}
        | {"--device_memory GB": "The memory of one GPU. By default this machine's."}
        | {"--link_speed GB/S": "The bandwidth between GPUs. `lit_sft doctor` measures it."}
        | {"--network_speed GB/S": "The bandwidth between machines. `lit_sft doctor` measures it."}
        | _JSON,
        "--config baichuan2_13b --trainer.devices 8 --device_memory 80",
    ),
    "doctor": Command(
        "Test this machine's GPUs, kernels, bandwidth and parallel strategies.",
        "doctor.command:doctor",
        {
            "--devices N": "How many GPUs to test. By default all, or two processes on the CPU.",
            "--strategies NAMES": "The strategies to try, separated by commas. By default all.",
            "--num_nodes N": "Also measure the network. Run the command on all N machines.",
        },
        "--strategies ddp,zero2",
    ),
    "prepare": Command(
        "Build a headline data set from CSL, LCSTS and XL-Sum, for the Baichuan2 configs.",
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
        {"--devices N": "The total number of GPUs that the run used, if the file does not say."},
        "train_lora.yaml > config.yaml",
        positional="FILE",
    ),
    "export": Command(
        "Write a run as a standalone model, with its adapter merged in.",
        "export:export",
        {"--out DIR": "Where to write the model: a new or empty folder. Required."}
        | _RUN
        | {"--format NAME": "By default merged. A Baichuan2 can also become llama or gguf."}
        | {"--dtype NAME": "bf16, fp16, fp32, or q8_0 for gguf. By default the base model's."},
        "--out exported",
    ),
    "chat": Command(
        "Talk to a run's model, or to any other model, in the terminal.",
        "chat:chat",
        _SERVED | {"--system TEXT": "The system prompt."},
        "--run logs/first",
    ),
    "serve": Command(
        "Serve a model over HTTP, with an OpenAI-compatible API.",
        "serve:serve",
        _SERVED
        | {
            "--adapter PATH": "A LoRA adapter in PEFT's format. Repeat as NAME=PATH for several.",
            "--host ADDRESS": "Where to listen. The default accepts only this machine.",
            "--port N": "By default 8000.",
            "--api_key KEY": "The key that clients must send. By default $LIT_SFT_API_KEY.",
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
            text,
            _WIDTH,
            initial_indent=f"  {name}".ljust(indent),
            subsequent_indent=" " * indent,
            break_on_hyphens=False,  # keeps a name such as exact-match on one line
        )
        for name, text in rows.items()
    )
