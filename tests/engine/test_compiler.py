"""Compiled steps against plain ones. Only the tests of Inductor itself build kernels."""

import os

import pytest
import torch
from peft import LoKrConfig, get_peft_model

from runner.model import compilation

from support import tiny
from support.compiling import (
    changing_steps,
    count_graphs,
    engines,
    largest_differences,
    step,
    with_lora,
)
from support.gradients import alone, some_rows
from support.interruptions import stopped
from support.preference_rows import DPO, PAIRS

PARTS = {"_norm", "_mlp", "_lora_sum", "_chunk_loss"}
COMPILED = ["hardware.compile=true", "adapter=all_linear"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3"])
def test_inductor_gives_the_plain_loss_and_gradients_from_few_graphs(kind, monkeypatch):
    graphs = count_graphs(monkeypatch, "inductor")
    differences = largest_differences(*engines(with_lora(kind)), steps=50)
    print(f"{kind}: differences of {differences} from the graphs {dict(graphs)}")
    assert max(differences) <= 1e-5
    assert graphs.keys() == PARTS
    assert max(graphs.values()) <= 4


@pytest.mark.gpu
@pytest.mark.slow
def test_a_card_runs_the_compiled_model_in_16_bits(monkeypatch):
    """A simulated card has no Triton to compile for, so it runs the graphs as they are traced."""
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    graphs = count_graphs(monkeypatch, "aot_eager" if "SIMULATED_GPU" in os.environ else "inductor")
    precision = "bf16" if torch.cuda.get_device_capability() >= (8, 0) else "fp16"
    compiled, plain = engines(with_lora("llama").cuda(), "cuda", precision)
    in_loss, in_gradients = largest_differences(compiled, plain, steps=20)
    assert in_loss <= 0.05
    assert in_gradients <= 0.1
    assert graphs.keys() == PARTS
    assert max(graphs.values()) <= 4


def checkpointed_with_dropout():
    model = with_lora("llama", lora_dropout=0.3)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def with_lokr():
    settings = LoKrConfig(target_modules=["q_proj", "up_proj"], init_weights=False)
    return get_peft_model(tiny.new_model("llama"), settings)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("build", "options", "plain_parts"),
    [
        (checkpointed_with_dropout, {}, set()),
        (lambda: tiny.new_model("gemma2"), {"measures_tokens": True}, {"_lora_sum"}),
        (lambda: with_lora("gpt2", fan_in_fan_out=True), {}, {"_norm"}),
        (lambda: with_lora("llama", use_dora=True), {}, {"_mlp", "_lora_sum"}),
        (with_lokr, {}, {"_mlp", "_lora_sum"}),
        (lambda: tiny.new_model("mixtral"), {"padded": True}, PARTS - {"_norm"}),
    ],
    ids=["checkpointing and dropout", "full tuning", "gpt2", "dora", "lokr", "experts"],
)
def test_other_ways_to_train_compile_what_they_can(build, options, plain_parts, monkeypatch):
    graphs = count_graphs(monkeypatch, "aot_eager")
    assert max(largest_differences(*engines(build(), **options), steps=8)) <= 1e-5
    assert graphs.keys() == PARTS - plain_parts
    assert max(graphs.values()) <= 4


@pytest.mark.slow
def test_autocast_needs_no_more_graphs(monkeypatch):
    graphs = count_graphs(monkeypatch, "aot_eager")
    model = with_lora("qwen3")
    model.get_base_model().to(torch.bfloat16)
    for weight in model.parameters():
        weight.data = weight.data.float() if weight.requires_grad else weight.data
    in_loss, in_gradients = largest_differences(*engines(model, precision="bf16"), steps=8)
    assert (in_loss <= 0.05, in_gradients <= 0.1) == (True, True)
    assert max(graphs.values()) <= 4


def test_scoring_compiles_nothing_and_a_step_leaves_no_trace(monkeypatch):
    graphs = count_graphs(monkeypatch, "eager")
    model = with_lora("llama", init_lora_weights=True)
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    compiled, _ = engines(model)
    step(compiled, some_rows())
    before = dict(graphs)
    with model.disable_adapter():
        list(compiled.log_probs(alone(some_rows())))
    assert graphs == before
    assert graphs.keys() == PARTS
    torch.testing.assert_close(dict(model.state_dict()), weights, atol=0, rtol=0)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_hook_on_one_layer_is_called_for_that_layer_alone(monkeypatch):
    count_graphs(monkeypatch, "eager")
    compiled, plain = engines(model := with_lora("llama"))
    step(compiled, some_rows())
    layer = model.get_base_model().model.layers[1].mlp.up_proj
    layer.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert max(largest_differences(compiled, plain, steps=1)) <= 1e-5


def assert_gives_up(model, reason, caplog, before=lambda engine: None):
    compiled, plain = engines(model)
    before(compiled)
    for rows in changing_steps(2):
        torch.testing.assert_close(step(compiled, rows), step(plain, rows), atol=0, rtol=0)
    assert reason in compiled.compiler.off_because
    assert caplog.text.count("Training without torch.compile") == 1


def test_a_fault_that_a_zero_b_would_hide_is_found(monkeypatch, caplog):
    def _lora_sum(frozen, low_rank, lora_b, scale):
        return frozen + lora_b(low_rank.detach() * scale) + 0 * low_rank.sum()

    count_graphs(monkeypatch, "eager")
    monkeypatch.setattr(compilation, "_lora_sum", _lora_sum)
    model = with_lora("llama", init_lora_weights=True)
    assert_gives_up(model, "differs from the plain one in the gradient of", caplog)


def test_a_failure_at_a_later_graph_repeats_the_step_plainly(monkeypatch, caplog):
    def fail_later(part, number, run):
        if part == "_mlp" and number > 1:
            raise RuntimeError("No room for kernels")
        return run

    def need_a_new_graph(engine):
        step(engine, some_rows())
        assert engine.compiler.off_because is None
        model.get_base_model().model.layers[1].mlp.up_proj.set_scale("default", 3)

    count_graphs(monkeypatch, "eager", fail_later)
    model = with_lora("llama")
    assert_gives_up(model, "compiling failed (No room for kernels)", caplog, need_a_new_graph)


@pytest.mark.slow
def test_a_machine_without_a_compiler_trains_plainly(caplog):
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        assert_gives_up(with_lora("llama"), "No working C++ compiler", caplog)


def test_a_compiler_that_is_switched_off_is_not_reported_as_used(monkeypatch, caplog):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert_gives_up(with_lora("llama"), "switched off", caplog)


def test_running_out_of_memory_in_the_check_halves_the_micro_batches(monkeypatch):
    def run_out_once(part, number, run):
        def run_or_fail(*inputs):
            if failures:
                raise failures.pop()
            return run(*inputs)

        return run_or_fail

    failures = [torch.OutOfMemoryError("CUDA out of memory.")]
    count_graphs(monkeypatch, "eager", run_out_once)
    compiled, plain = engines(with_lora("llama", init_lora_weights=True))
    expected = step(plain, some_rows())
    torch.testing.assert_close(step(compiled, some_rows()), expected, atol=1e-5, rtol=0)
    assert (compiled.tokens_per_pass, compiled.compiler.off_because) == (48, None)


def test_the_models_own_error_is_not_blamed_on_compiling(monkeypatch, caplog):
    compiled, _ = engines(model := with_lora("llama"))
    monkeypatch.setattr(model, "forward", lambda **inputs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        step(compiled, some_rows())
    assert "without torch.compile" not in caplog.text


def test_a_compiled_run_has_the_plain_runs_id_and_weights(train, monkeypatch):
    count_graphs(monkeypatch, "eager")
    compiled, plain = train(*COMPILED), train("adapter=all_linear", "output_dir=plain")
    assert (compiled.summary.torch_compiled, compiled.summary.not_compiled_because) == (True, None)
    assert (plain.summary.torch_compiled, plain.id) == (False, compiled.id)
    assert plain.summary.not_compiled_because == "the device is not a CUDA GPU"
    assert tiny.losses(compiled) == pytest.approx(tiny.losses(plain), abs=1e-5)
    tiny.assert_same_weights(compiled, plain, 1e-4)


@pytest.mark.slow
def test_a_resumed_run_is_checked_again_and_ends_as_an_unbroken_one(train, monkeypatch):
    count_graphs(monkeypatch, "eager")
    settings = [*COMPILED, "adapter.dropout=0.2", "merge=false"]
    stopped(train, 3, *settings)
    resumed, unbroken = train(*settings), train(*settings, "output_dir=unbroken")
    assert (resumed.summary.resumed_from, resumed.summary.torch_compiled) == (3, True)
    tiny.assert_same_weights(resumed, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [DPO, ["hardware=4bit", "hardware.device=cpu"]])
def test_dpo_and_a_4_bit_base_train_alike_when_compiled(train, monkeypatch, settings):
    graphs = count_graphs(monkeypatch, "aot_eager")
    tiny.write_rows("pairs.jsonl", PAIRS)
    settings = [*settings, *COMPILED, "merge=false"]
    compiled = train(*settings)
    plain = train(*settings, "hardware.compile=false", "output_dir=plain")
    assert compiled.summary.torch_compiled
    assert tiny.losses(compiled) == pytest.approx(tiny.losses(plain), abs=1e-4)
    assert max(graphs.values()) <= 4
