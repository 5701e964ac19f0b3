"""The fused loss inside transformers' models, against the same models as they come, in FP32."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from support.common import error, under
from support.ranks import DEVICE, on_ranks

import ottava
from ottava.common.recipe import Float8CurrentScaling

transformers = pytest.importorskip("transformers")

from ottava.integrations.transformers import head  # noqa: E402
from ottava.integrations.transformers.logits import LazyLogits  # noqa: E402

VOCABULARY, TOLERANCE = 50, 1e-4
SIZES = {
    "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2,
    "num_key_value_heads": 2, "vocab_size": VOCABULARY, "initializer_range": 0.2, "use_cache": False,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
FAMILIES = {
    "llama": {},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 2.0},
    "gemma3_text": {"head_dim": 16, "final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "phi": {},  # its head has a bias
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def pair(device, family="llama", recipe=None, **options):
    """An adopted model, and its twin as transformers has it."""
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES.get(family, {}), **options)
    stock = transformers.AutoModelForCausalLM.from_config(config).to(device)
    ours = copy.deepcopy(stock)
    quantize(ours, recipe)
    return ours, stock


def quantize(model, recipe):
    """Adopt the head, in high precision if `recipe` is None."""
    assert head.adopt(model, recipe and {model.lm_head: "lm_head"}) is None
    if recipe:
        ottava.prepare(model, recipe)


def batch(device):
    tokens = torch.randint(1, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0)).to(device)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 5 == 0, -100)}


def step(model, objective=lambda out: out.loss, **arguments):
    """The objective, and all gradients as one vector."""
    model.zero_grad()
    value = objective(model(**batch(next(model.parameters()).device) | arguments))
    value.backward()
    grads = [getattr(p.grad, "full_tensor", p.grad.detach)() for p in model.parameters() if p.grad is not None]
    return value.detach(), torch.cat([grad.flatten() for grad in grads])


def assert_same_step(ours, stock, *args, fused=True, tolerance=TOLERANCE, **arguments):
    with ottava.explain() as report:
        got = step(ours, *args, **arguments)
    assert bool(report.backends("linear_cross_entropy")) == fused
    assert all(error(*both) < tolerance for both in zip(got, step(stock, *args, **arguments)))


@pytest.fixture
def no_logits(monkeypatch):
    monkeypatch.setattr(head._HeadCall, "values", lambda call: pytest.fail("the logits were computed"))


def distilled(out):
    return out.loss + out.logits[:, :-1].float().logsumexp(-1).square().mean()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_matches_without_logits(device, family, no_logits):
    ours, stock = pair(device, family)
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_same_step(ours, stock)


@pytest.mark.parametrize("family", ["gemma2", "phi"])
def test_logits_on_demand_have_their_gradient(device, family):
    assert_same_step(*pair(device, family), distilled)


def test_a_multimodal_model_inside_another_module(device, no_logits):
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlavaConfig(text_config=dict(SIZES), vision_config=vision | {"image_size": 28})
    stock = transformers.LlavaForConditionalGeneration(config).to(device)
    ours = copy.deepcopy(stock)
    assert head.adopt(torch.nn.ModuleDict({"policy": ours})) is None
    assert_same_step(ours, stock)


def test_the_arguments_of_the_loss(device, no_logits):
    ours, stock = pair(device)
    tokens = batch(device)["input_ids"]
    for arguments in (
        {"num_items_in_batch": 7},
        {"num_items_in_batch": torch.tensor(40), "shift_labels": tokens.flip(1)},
        {"labels": tokens, "ignore_index": int(tokens[0, 3])},
        {"labels": tokens[:, -4:], "logits_to_keep": 4},
    ):
        assert_same_step(ours, stock, **arguments)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


def written_through_a_view(logits):
    logits = logits.clone()
    before, row = logits * 2, logits[0]
    logits[0, 1] = 0
    return before.square().sum() + (row * 3).square().sum()


@pytest.mark.parametrize(
    "use",
    [
        written_through_a_view,
        lambda logits: Reversed.apply(logits).square().sum(),
        lambda logits: torch.cat([logits, -logits])[..., 3].exp().sum(),
        lambda logits: (logits.detach() * logits.view(-1, VOCABULARY)[2]).sum() + logits.tolist()[0][1][2],
        lambda logits: (pickle.loads(pickle.dumps(logits.detach())) * logits).sum(),
    ],
)
def test_lazy_logits_act_as_a_tensor(device, use):
    assert_same_step(*pair(device), lambda out: use(out.logits))


@pytest.mark.parametrize(
    "change",
    [
        lambda logits: (logits[..., :-1, :].contiguous().view(-1, VOCABULARY)[2:] / 3).tanh() * 5,
        lambda logits: logits[1].tanh().tanh(),
        lambda logits: logits.detach(),
        lambda logits: logits.add_(1).mul_(2),
    ],
)
def test_the_loss_follows_what_was_done_to_the_logits(device, change):
    ours, stock = pair(device)

    def objective(out):
        logits = change(out.logits)
        target = torch.full(logits.shape[:-1], 3, device=device)
        return out.loss + head.causal_lm_loss(logits, None, VOCABULARY, shift_labels=target)

    assert_same_step(ours, stock, objective)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_and_generation(device, mode):
    ours, stock = pair(device, "gemma2")
    inputs = batch(device)
    early = ours(**inputs)
    with mode():
        got, want = ours(**inputs), stock(**inputs)
        assert error(got.loss, want.loss) < TOLERANCE and error(early.logits[1], want.logits[1]) < TOLERANCE
        assert type(ours(inputs["input_ids"]).logits) is torch.Tensor
    assert error(got.logits, want.logits) < TOLERANCE
    assert torch.equal(*(model.generate(inputs["input_ids"], max_new_tokens=3) for model in (ours, stock)))


def test_stale_logits_raise(device):
    ours, _ = pair(device)
    for change in torch.optim.SGD(ours.parameters()).step, ours.lm_head.reset_parameters:
        out, kept = ours(**batch(device)), ours(**batch(device))
        before = kept.logits.sum()
        change()
        assert "LazyLogits" in repr(out) and kept.logits.sum() == before
        with pytest.raises(RuntimeError, match="plain_logits=True"):
            out.logits.sum()


def test_a_step_by_hand_makes_logits_stale_too():
    ours, _ = pair(cpu := torch.device("cpu"))  # on a GPU the check is an assertion, which ends the process
    out = ours(**batch(cpu))
    out.loss.backward()
    ours.lm_head.weight.data -= ours.lm_head.weight.grad
    with pytest.raises(RuntimeError, match="plain_logits=True"):
        out.logits.sum()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_copy_of_the_logits_and_those_of_a_frozen_head_outlive_a_step(device, frozen):
    ours, stock = pair(device)
    ours.lm_head.requires_grad_(not frozen)
    out = ours(**batch(device))
    kept = out.logits if frozen else out.logits.detach().clone()
    out.loss.backward()
    torch.optim.SGD(ours.parameters(), lr=1).step()
    assert error(kept, stock(**batch(device)).logits) < TOLERANCE


def test_lazy_logits_refuse_to_change_shape_in_place(device):
    logits = pair(device)[0](**batch(device)).logits
    with pytest.raises(RuntimeError, match="without the underscore"):
        logits.transpose_(1, 2)
    assert not logits.detach_().requires_grad


def test_torch_autocast_with_fp32_parameters(device):
    ours, stock = pair(device)
    for model in ours, stock:
        model.forward = torch.autocast(device.type, torch.bfloat16)(model.forward)
    assert_same_step(ours, stock, distilled, tolerance=2e-2)
    assert ours(**batch(device)).logits.dtype == torch.bfloat16


def test_the_recipe_is_the_one_adopted_with(device):
    ours, stock = pair(device)
    with under("current"):
        assert_same_step(ours, stock)
    quantize(ours, Float8CurrentScaling())
    inputs = batch(device)
    assert 0.005 < error(step(ours, distilled)[1], step(stock, distilled)[1]) < 0.15
    plain = ours(inputs["input_ids"]).logits
    assert torch.equal(ours(**inputs).logits, plain) and 0.005 < error(plain, stock(**inputs).logits) < 0.1
    with under(None):
        assert_same_step(ours, stock)


def test_copies_resizing_and_release(device):
    ours, stock = pair(device, tie_word_embeddings=True)
    for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert twin.lm_head.weight is twin.get_input_embeddings().weight
        assert_same_step(twin, stock)
    for model in ours, stock:
        torch.manual_seed(0)
        model.resize_token_embeddings(64, mean_resizing=False)
    assert_same_step(ours, stock)
    head.release(torch.nn.ModuleList([ours]))
    assert type(ours.lm_head) is torch.nn.Linear and ours.loss_function is stock.loss_function
    assert_same_step(ours, stock, fused=False)


def test_what_cannot_be_fused_gets_plain_logits(device):
    ours, stock = pair(device)
    for model in ours, stock:
        model.lm_head.register_forward_hook(lambda module, args, logits: logits.flip(-1))
    assert_same_step(ours, stock, fused=False)
    assert "hooks" in head.adopt(stock)
    stock.loss_function = lambda logits, **_: logits.sum()
    assert "not that of a causal" in head.adopt(stock)
    assert "no transformers model" in head.adopt(stock.model)


def test_threads_do_not_share_their_labels(device):
    ours, _ = pair(device)
    inputs = batch(device)
    is_lazy = lambda labels: isinstance(ours(inputs["input_ids"], labels=labels).logits, LazyLogits)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(is_lazy, [inputs["labels"], None] * 4)) == [True, False] * 4


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [None, Float8CurrentScaling()])
def test_a_compiled_model_has_plain_logits(device, recipe):
    ours, stock = pair(device, recipe=recipe)
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(ours, stock, fused=False, tolerance=0.15 if recipe else TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]])
def test_lora_after_adoption(device, targets):
    peft = pytest.importorskip("peft")

    def wrapped(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    ours, stock = map(wrapped, pair(device))
    assert_same_step(ours, stock, fused="lm_head" not in targets)
    assert (head.adopt(ours) is None) == ("lm_head" not in targets)


@pytest.mark.slow
def test_trainer_computes_no_logits(device, tmp_path, no_logits):
    pytest.importorskip("accelerate")
    rows = [{name: values[row].cpu() for name, values in batch(device).items()} for row in (0, 1)] * 2
    options = {"max_steps": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "bf16": True}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=device.type == "cpu", save_strategy="no", **options)
    ours, stock = (
        transformers.Trainer(model, arguments, train_dataset=rows).train() for model in pair(device, "gemma2")
    )
    assert ours.training_loss == pytest.approx(stock.training_loss, rel=1e-2)


def in_parallel(layout):
    from torch.distributed.fsdp import fully_shard

    def ddp(model):
        return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    def fsdp(*names, reshard=True):
        def wrap(model):
            if names:
                fully_shard([model.get_submodule(name) for name in names], mesh=mesh, reshard_after_forward=reshard)
            return fully_shard(model, mesh=mesh, reshard_after_forward=reshard)

        return wrap

    mesh = dist.init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    wrap = {
        "ddp": ddp,
        "root": fsdp(),
        "head": fsdp("lm_head"),
        "tail": fsdp("model.norm", "model.embed_tokens", "lm_head", reshard=False),  # as accelerate has it
    }[layout]
    tokens = batch(DEVICE)["input_ids"].roll(dist.get_rank(), 1)
    ours, stock = map(wrap, pair(DEVICE, tie_word_embeddings=layout != "head"))
    assert_same_step(ours, stock, input_ids=tokens)
    assert_same_step(ours, stock, lambda out: out.logits.square().mean(), input_ids=tokens)
    assert_same_step(ours, stock, distilled, input_ids=tokens)
    out = ours(**batch(DEVICE))
    out.loss.backward()
    assert out.logits.folded() is not None  # nothing has read them
    assert error(out.logits, stock(**batch(DEVICE)).logits) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "root", "tail", "head"])
def test_ddp_and_fsdp2(layout):
    on_ranks(2, in_parallel, layout, timeout=120)
