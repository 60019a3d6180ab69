"""Writes the example in a model card, which prompts the model with plain transformers."""

from runner.config import migrations
from runner.runs import hub
from runner.runs.folder import Run, read_json
from runner.runs.summary import Summary

_FOLDER = 'folder = "."  # The path of this folder, or its id on the Hub.'
_MERGED = f"""from transformers import pipeline

{_FOLDER}
generator = pipeline("text-generation", folder)"""
_PIPELINE = """tokenizer = AutoTokenizer.from_pretrained(folder)
generator = pipeline("text-generation", model, tokenizer=tokenizer)"""
_ADAPTER = f"""from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, pipeline

{_FOLDER}
model = AutoPeftModelForCausalLM.from_pretrained(folder)
{_PIPELINE}"""
_MULTIMODAL_ADAPTER = f"""from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoTokenizer, pipeline

{_FOLDER}
base = PeftConfig.from_pretrained(folder).base_model_name_or_path
model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), folder)
{_PIPELINE}"""
_CHAT = """messages = [{"role": "user", "content": "YOUR PROMPT"}]
(result,) = generator(messages, do_sample=False, max_new_tokens=128)
print(result["generated_text"][-1]["content"])"""
_TEXT = """(result,) = generator("THE START OF A TEXT", max_new_tokens=64)
print(result["generated_text"])"""
_MERGED_FOR_IMAGES = _MERGED.replace("text-generation", "image-text-to-text")
_ADAPTER_FOR_IMAGES = f"""from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor, pipeline

{_FOLDER}
base = PeftConfig.from_pretrained(folder).base_model_name_or_path
model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), folder)
processor = AutoProcessor.from_pretrained(folder)
generator = pipeline("image-text-to-text", model, processor=processor)"""
_ABOUT_AN_IMAGE = """image = {"type": "image", "path": "IMAGE.png"}
content = [image, {"type": "text", "text": "YOUR PROMPT"}]
settings = {"do_sample": False, "max_new_tokens": 128}
(result,) = generator(text=[{"role": "user", "content": content}], generate_kwargs=settings)
print(result["generated_text"][-1]["content"])"""


def _adapts_multimodal_base(run: Run) -> bool:
    model = run.stored_recipe.model
    config = read_json(hub.folder_of((model.source or [])[0], model.revision) / "config.json")
    has_tower = isinstance(config, dict) and "vision_config" in config
    return has_tower and not migrations.lacks_vision_tower(run.identity or {})


def usage_example(run: Run, summary: Summary, is_adapter: bool) -> str:
    """Returns a code block that loads the run's adapter or model, and prints one answer."""
    if summary.has_images:
        loading = _ADAPTER_FOR_IMAGES if is_adapter else _MERGED_FOR_IMAGES
        return f"```python\n{loading}\n{_ABOUT_AN_IMAGE}\n```"
    loading = _MERGED
    if is_adapter:
        loading = _MULTIMODAL_ADAPTER if _adapts_multimodal_base(run) else _ADAPTER
    asking = _CHAT if summary.data and summary.data.template else _TEXT
    return f"```python\n{loading}\n{asking}\n```"
