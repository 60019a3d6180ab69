"""A tiny chat model that has learnt three facts by heart."""

import functools

import runner

from support import tiny

FACTS = {
    "Who rules Zembla?": "the old owl",
    "What do glimmers eat?": "blue and green",
    "Where is Quor?": "big red fox",
}


@functools.cache
def run_on_facts(temporary_root, models):
    """Returns a run that knows `FACTS`. It is trained once and shared, so do not change it."""
    folder = temporary_root / "facts"
    folder.mkdir(exist_ok=True)
    file = tiny.write_rows(
        folder / "facts.jsonl", [{"question": q, "answer": a} for q, a in FACTS.items()]
    )
    settings = [
        f"model.source={models('llama')}",
        f"data.train={file}",
        f"data.eval={file}",
        f"output_dir={folder}/outputs",
    ]
    settings += [
        "adapter=vocab_extension",
        "data.template=chatml",
        "train.max_steps=50",
        "train.learning_rate=0.01",
    ]
    return runner.run(
        None,
        [
            *settings,
            "tracker=none",
            "hardware=cpu",
            "name='<b>x</b>'",
            "samples.prompts=[hf_abcdefghijklmnopqrstuvwx]",
        ],
    )
