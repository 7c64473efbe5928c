"""Published models, downloaded from Hugging Face, against CPU PyTorch."""

import pytest
import torch
from torch.nn import functional

import symcl.torch  # noqa: F401

pytestmark = [pytest.mark.full, pytest.mark.pretrained]


def resnet18(weights, x):
    """The network behind timm's parameter names. timm itself needs torchvision."""

    def layer(x, convolution, norm, stride):
        filters = weights[f"{convolution}.weight"]
        statistics = [weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]
        return functional.batch_norm(functional.conv2d(x, filters, None, stride, filters.shape[-1] // 2), *statistics)

    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{number}" for stage in (1, 2, 3, 4) for number in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = layer(layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu(), f"{block}.conv2", f"{block}.bn2", 1)
        x = (y + (x if stride == 1 else layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2))).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def test_resnet18_gives_the_same_top_five():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from sklearn.datasets import load_sample_image

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    photo = torch.tensor(load_sample_image("flower.jpg")).permute(2, 0, 1)[None, :, :, 106:533] / 255
    x = (functional.interpolate(photo, 224, mode="bilinear") - 0.45) / 0.225
    expected = resnet18(weights, x)
    found = resnet18({name: value.to("ocl") for name, value in weights.items()}, x.to("ocl"))
    assert found.topk(5).indices.tolist() == expected.topk(5).indices.tolist()
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_distilgpt2_gives_the_same_greedy_text():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def text(device):
        prompt = tokenizer("The quickest way to learn a language is", return_tensors="pt").to(device)
        tokens = model.to(device).generate(**prompt, max_new_tokens=6, do_sample=False, pad_token_id=50256)
        assert tokens.device.type == device
        return tokenizer.decode(tokens[0].tolist())

    assert text("cpu") == text("ocl")
