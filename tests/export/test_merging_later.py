"""`merge` turns a run that was trained with merge=false into the model that PEFT gives."""

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import runner


def test_merging_later(train, cli, models):
    run = train("merge=false")
    assert not run.model_dir.exists()
    ids = torch.arange(20, 40)[None]
    unmerged = runner.load(run)[0](ids).logits
    assert cli("merge", run.id, "--json").json["exports"]["model"]["max_difference"] < 1e-4
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(models("llama")), run.adapter_dir
    )
    for logits in (unmerged, AutoModelForCausalLM.from_pretrained(run.model_dir)(ids).logits):
        torch.testing.assert_close(logits, adapted(ids).logits, atol=1e-4, rtol=0)
    assert "### Response" in AutoTokenizer.from_pretrained(run.model_dir).chat_template
