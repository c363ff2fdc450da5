"""Writes tests/stored/int4: the tiny model, as each int4 format's own library quantizes, packs and unpacks it.

    pip install --no-deps auto-gptq==0.7.1 autoawq==0.2.9 compressed-tensors==0.21.0 loguru
    python -m testbed.int4_folders NAME...

`compressed-ordered` needs compressed-tensors 0.14, since later releases dropped that order. The libraries are no
dependencies. The first two do not import beside transformers 5, so only their quantizers and layers are loaded.
"""

import hashlib
import json
import shutil
import sys
from functools import partial
from importlib.util import find_spec, module_from_spec
from unittest import mock

import torch
import transformers

from mistral_serve.schemas.model_config import is_quantized, name_of
from testbed import family

STORED = family.TINY.parents[1] / "int4"


def digest(values):
    """Of float32 values, whatever the signs of their zeros."""
    return hashlib.sha256((values.float() + 0.0).contiguous().numpy().tobytes()).hexdigest()[:16]


def projections(model):
    return {name: module for name, module in model.named_modules() if is_quantized(f"{name}.weight")}


def without_running_it(*packages):
    for name in packages:
        sys.modules.setdefault(name, module_from_spec(find_spec(name)))


def gptq(model, folder, **options):
    without_running_it("auto_gptq", "auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    config, unpacked = transformers.GPTQConfig(bits=4, **options), {}
    inputs = torch.randn(1, 256, 64) * torch.rand(64)
    for name, linear in projections(model).items():
        solver = GPTQ(linear)
        solver.quantizer.configure(4, perchannel=True, sym=config.sym, mse=False)
        solver.add_batch(inputs, None)
        with mock.patch.object(torch.cuda, "synchronize"):
            scales, zeros, groups = solver.fasterquant(group_size=config.group_size, actorder=config.desc_act)
        layer = QuantLinear(4, config.group_size, linear.in_features, linear.out_features, False)
        layer.pack(linear.half(), scales, zeros, groups)
        unpacked[name] = layer.float()(torch.eye(linear.in_features)).T
        model.set_submodule(name, layer.half())
    model.config.quantization_config = config.to_dict()
    model.half().save_pretrained(folder)
    return unpacked


def awq(model, folder, group_size):
    without_running_it("awq", "awq.modules", "awq.modules.linear", "awq.models")
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    unpacked = {}
    for name, linear in projections(model).items():
        low, high = linear.weight.unflatten(1, (-1, group_size)).aminmax(dim=2)
        scales = ((high - low) / 14).half().float()
        layer = WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T, zeros=(-low / scales).round().T)
        unpacked[name] = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group_size).T
        model.set_submodule(name, layer)
    model.config.quantization_config = AwqConfig(q_group_size=group_size).to_transformers_dict()
    model.half().save_pretrained(folder)
    return unpacked


def compressed(model, folder, **options):
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, **options}}
    ignore = ["lm_head", "re:.*vision_tower.*", "re:.*multi_modal_projector.*"]
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=ignore))
    size, order, unpacked = options.get("group_size", 64), torch.randperm(64), {}
    for name, linear in projections(model).items():
        weight, arguments, ordered = linear.weight, linear.quantization_scheme.weights, {}
        if hasattr(linear, "weight_g_idx"):
            weight, ordered = weight[:, order], {"g_idx": linear.weight_g_idx.copy_(order.argsort() // size)}
        scales, zeros = calculate_qparams(*weight.unflatten(1, (-1, size)).aminmax(dim=2), arguments)
        scales = linear.weight_scale.copy_(scales.bfloat16())
        zeros = linear.weight_zero_point.copy_(zeros)
        unpacked[name] = fake_quantize(linear.weight, scales, zeros, arguments, **ordered)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.bfloat16().save_pretrained(folder)
    compressor.update_config(folder)
    return unpacked


FOLDERS = {
    "gptq": partial(gptq, group_size=128, sym=True, desc_act=False),
    "gptq-ordered": partial(gptq, group_size=32, sym=False, desc_act=True),
    "awq": partial(awq, group_size=32),
    "compressed": partial(compressed, strategy="channel"),
    "compressed-asymmetric": partial(compressed, strategy="group", group_size=32, symmetric=False),
    "compressed-ordered": partial(compressed, strategy="group", group_size=32, actorder="group"),
}


@torch.no_grad()
def write(name):
    torch.manual_seed(0)
    folder = STORED / name
    shutil.rmtree(folder, ignore_errors=True)
    unpacked = FOLDERS[name](family.reference(family.TINY), folder)
    digests = {f"{name_of(module)}.weight": digest(values) for module, values in unpacked.items()}
    (folder / "unpacked.json").write_text(json.dumps(digests, indent=2) + "\n")
    (folder / "generation_config.json").unlink()  # the tests add the tiny model's own, with its tokenizer


if __name__ == "__main__":
    for name in sys.argv[1:]:
        write(name)
