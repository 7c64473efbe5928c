"""Where the CPU's own result is random, undefined or wrong, so that `ocl` cannot be held to it."""

from fnmatch import fnmatchcase
from typing import NamedTuple


class Exempt(NamedTuple):
    """Each field but the reason lists patterns. A kind of difference ends in the number of the result."""

    operators: str
    variations: str
    kinds: str
    reason: str


_NUMBERS = "values:* infinities:*"
_NORMS = "*batch_norm* *group_norm *layer_norm *instance_norm"
EXEMPTIONS = [
    Exempt(
        """cauchy exponential geometric log_normal normal normal.* uniform randn randn_like rand_like randint
        randint_like multinomial bernoulli *dropout *dropout?d *dropout.with_train *.rrelu *_lowrank""",
        "*",
        "everything",
        "The samples give random results. Other tests check the distributions.",
    ),
    Exempt(
        "jiterator_* torch._scaled_mm* *._flash_* *._efficient_* *triton* *sparse*",
        "*",
        "everything",
        "These are not for dense tensors on the CPU.",
    ),
    Exempt("empty empty_* new_empty* resize_ resize_as_", "*", _NUMBERS, "New memory has no defined contents."),
    Exempt("tensor_split", "*", "refused", "PyTorch itself wants the indices on the CPU, whatever the device."),
    Exempt("topk", "*", "values:1 values:2", "Which of several equal elements is chosen is not defined."),
    Exempt("msort", "*float16", "values:1", "The sort is not stable, so equal elements may trade gradients."),
    Exempt(
        "native_*_norm _native_batch_norm_legit",
        "*float16",
        "type:1 type:2",
        "The statistics for the backward pass are float32, as on CUDA. The CPU's float16 ones spoil its gradients.",
    ),
    Exempt(
        f"{_NORMS} var_mean* std_mean* _softmax_backward_data",
        "NaN*",
        "infinities:*",
        "Whether the CPU gives an infinity or NaN depends on how it happens to group a sum.",
    ),
    Exempt(
        "*.hardswish *.elu *.celu *.selu *.softshrink *.hardshrink *.relu6 *.hardtanh logit",
        "NaN*",
        "values:1 infinities:1",
        "For the slope at NaN, the CPU's vector loop and its scalar loop give different answers.",
    ),
    Exempt(
        "*polygamma*",
        "NaN* extreme*",
        _NUMBERS,
        "The CPU gives rounding errors at the poles, which are the negative integers, and NaN for the limit 0.",
    ),
    Exempt("*.soft_margin_loss", "large* NaN* retyped", _NUMBERS, "The CPU overflows in log(1 + exp(x))."),
    Exempt(
        "*.nll_loss *.max_pool3d native_group_norm", "reordered", "accepted", "The CPU fails on some orders of axes."
    ),
    Exempt("*.triplet_margin*", "extreme?int16", "values:0", "Two float32 distances near 32768 cancel."),
    Exempt("native_group_norm", "large*", "infinities:3", "Autograd's formula for the statistics overflows on both."),
    Exempt(
        "*.grid_sample grid_sampler_2d",
        "NaN*",
        _NUMBERS,
        "The CPU gives NaN for a position at infinity or NaN, where PyTorch's manual and CUDA give the padding.",
    ),
    Exempt(
        "native_batch_norm _native_batch_norm_legit _batch_norm_with_update *max_pool2d_with_indices_backward",
        "misshapen retyped",
        "everything",
        "The CPU leaves the checks to the public function, and reads out of bounds.",
    ),
    Exempt(
        "*.conv?d *.conv_transpose?d *.embedding_bag",
        "retyped",
        "refused",
        "The CPU converts a bias or offsets of another dtype on some paths only.",
    ),
    Exempt(
        "*_attention", "misshapen", "refused", "The CPU's kernel takes fewer values than keys, and reads beyond them."
    ),
    Exempt(
        "*_attention",
        "NaN*",
        "values:[123] infinities:*",
        "Which gradients a NaN reaches through a weight of zero depends on the blocks that the CPU's kernel skips.",
    ),
    Exempt(
        "native_batch_norm _native_batch_norm_legit _batch_norm_with_update *.embedding_bag *.pdist",
        "emptied",
        "everything",
        "The CPU's backward pass crashes the process.",
    ),
    Exempt(
        "addmv *.conv?d *.conv_transpose?d *.pad.re* *.pixel_*shuffle",
        "emptied",
        "accepted",
        "The CPU refuses some empty arrays for which the result is well defined.",
    ),
    Exempt("*.group_norm", "emptied", "values:* infinities:*", "The CPU gives a sum of no terms as NaN."),
    Exempt("repeat_interleave", "emptied", "refused", "With no repeats, the CPU overlooks a wrong `output_size`."),
    Exempt("*margin_loss", "retyped", "lacking", "The CPU has no float16 kernel."),
    Exempt(
        "*.embedding_bag", "NaN*", _NUMBERS, "The CPU's largest element is NaN only if that comes first in its bag."
    ),
    Exempt(
        "xlogy special.xlog1py", "*float16", "values:1", "Autograd sums rounded terms, and the CPU rounds each twice."
    ),
    Exempt("cdist *.pdist", "NaN*", _NUMBERS, "For p=inf, the CPU drops a NaN or keeps it according to its position."),
    Exempt("as_strided_scatter", "reordered", "accepted", "The CPU fails an internal assertion."),
    Exempt(
        "narrow_copy", "errors", "error", "The CPU fails an internal assertion, where other devices raise IndexError."
    ),
    Exempt(
        "*.linear_cross_entropy.chunked*",
        "*float16 retyped",
        f"{_NUMBERS} refused",
        "PyTorch's own Python code chooses the dtype of the logits by the name of the device.",
    ),
    Exempt(
        "*.conv3d *.conv_transpose3d",
        "reordered",
        "strides:*",
        "The CPU keeps channels last only where the sizes and its number of threads make it choose oneDNN.",
    ),
    Exempt(
        "*.scaled_dot_product_attention",
        "*",
        "strides:[123]",
        "The order of the CPU's gradients depends on the kernel that it picks, whatever the order of the operands.",
    ),
    Exempt(
        """*.pad.re* *.unfold *.interpolate.nearest* *.upsample_nearest *max_pool* *max_unpool* bucketize clamp ldexp
        *.conv?d *.conv_transpose?d *.avg_pool?d *.local_response_norm""",
        "int64 uint8 bool extreme* retyped",
        "lacking",
        "The CPU has these for some integer dtypes only. They mean the same for the others.",
    ),
]


def is_excepted(name, variation, kind):
    def matches(text, patterns):
        return any(fnmatchcase(text, pattern) for pattern in patterns.split())

    return any(all(map(matches, (name, variation, kind), exemption)) for exemption in EXEMPTIONS)
