"""Stand-ins for the card's fused kernels, which a CPU lacks or builds from many operations.

Each is one operation that keeps for the backward pass what the real kernel keeps.
"""

from itertools import pairwise

import torch
import torch.nn.attention.varlen
from torch import Tensor
from torch.library import custom_op, register_kernel


@custom_op("simulated::rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    inverse = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x * inverse * weight).to(x.dtype), inverse


@custom_op("simulated::rms_norm_backward", mutates_args=())
def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, inverse: Tensor
) -> tuple[Tensor, Tensor]:
    unit, weighted = x * inverse, grad.float() * weight
    x_grad = inverse * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
    return x_grad.to(x.dtype), (grad * unit).flatten(0, -2).sum(0).to(weight.dtype)


def _keep_for_rms_norm(ctx, inputs, output):
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:2], output[1])


rms_norm.register_fake(
    lambda x, *_: (torch.empty_like(x), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32))
)
rms_norm_backward.register_fake(lambda _, x, w, __: (torch.empty_like(x), torch.empty_like(w)))
rms_norm.register_autograd(
    lambda ctx, grad, _: (*rms_norm_backward(grad, *ctx.saved_tensors), None),
    setup_context=_keep_for_rms_norm,
)


@custom_op("simulated::float32_product", mutates_args=())
def float32_product(a: Tensor, b: Tensor) -> Tensor:
    return a.float() @ b.float()


float32_product.register_fake(lambda a, b: a.new_empty(len(a), b.size(1), dtype=torch.float32))


def _attend(q, k, v, kept=1.0, grad=None, before=-1):
    """Causal attention on (..., heads, time, size) or, given `grad`, its three gradients.

    As in flash attention, the last query sees the last key, and `before` earlier ones or all.
    """
    sharing, scale = q.size(-3) // k.size(-3), q.size(-1) ** -0.5
    q, k, v = q.float(), *(x.float().repeat_interleave(sharing, -3) for x in (k, v))
    visible = torch.ones(q.size(-2), k.size(-2), dtype=torch.bool).tril(k.size(-2) - q.size(-2))
    if before >= 0:
        visible = visible.triu(k.size(-2) - q.size(-2) - before)
    weights = (q @ k.mT * scale).where(visible, -torch.inf).softmax(-1).nan_to_num()
    if grad is None:
        return (weights * kept) @ v
    pull = grad.float() @ v.mT * kept
    scores = weights * (pull - (weights * pull).sum(-1, keepdim=True)) * scale
    shared = scores.mT @ q, (weights * kept).mT @ grad.float()
    return scores @ k, *(x.unflatten(-3, (-1, sharing)).sum(-3) for x in shared)


def _kept(q, k, dropout, seed):
    generator = torch.Generator().manual_seed(int(seed))
    return (torch.rand(*q.shape[:-1], k.size(-2), generator=generator) >= dropout) / (1 - dropout)


@custom_op("simulated::dropout_attention", mutates_args=())
def dropout_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float, seed: Tensor) -> Tensor:
    return torch.empty_like(q).copy_(_attend(q, k, v, _kept(q, k, dropout, seed)))


@custom_op("simulated::dropout_attention_backward", mutates_args=())
def dropout_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, seed: Tensor, dropout: float
) -> list[Tensor]:
    grads = _attend(q, k, v, _kept(q, k, dropout, seed), grad)
    return [torch.empty_like(x).copy_(g) for x, g in zip((q, k, v), grads, strict=True)]


def _keep_for_attention(ctx, inputs, output):
    q, k, v, ctx.dropout, seed = inputs
    ctx.save_for_backward(q, k, v, output, seed)


dropout_attention.register_fake(lambda q, *_: torch.empty_like(q))
dropout_attention_backward.register_fake(lambda _, *x: [*map(torch.empty_like, x[:3])])
dropout_attention.register_autograd(
    lambda ctx, g: (*dropout_attention_backward(g, *ctx.saved_tensors, ctx.dropout), None, None),
    setup_context=_keep_for_attention,
)


def _sequences(q, query_starts, key_starts, max_q, max_k, is_causal, window):
    assert q.dtype in (torch.float16, torch.bfloat16), "flash attention takes 16-bit numbers"
    assert q.size(-1) % 8 == 0 and query_starts.dtype == key_starts.dtype == torch.int32
    assert is_causal or window[1] == 0
    assert query_starts.diff().max() <= max_q and key_starts.diff().max() <= max_k
    pairs = zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True)
    return [(slice(*own), slice(*seen)) for own, seen in pairs if own[0] < own[1]]


# The real kernels leave what no sequence covers unwritten, so these leave NaN there.
@register_kernel("torch_attn::_varlen_attn", "cpu")
def _varlen(q, k, v, query_starts, key_starts, max_q, max_k, is_causal, scale, window, *_):
    out = torch.full_like(q, torch.nan)
    for own, seen in _sequences(q, query_starts, key_starts, max_q, max_k, is_causal, window):
        heads_first = (x.transpose(0, 1) for x in (q[own], k[seen], v[seen]))
        out[own] = _attend(*heads_first, before=window[0]).transpose(0, 1)
    return out, torch.zeros(q.size(1), len(q)), torch.zeros(2, dtype=torch.uint64)


@register_kernel("torch_attn::_varlen_attn_backward", "cpu")
def _varlen_backward(grad, q, k, v, out, sums, *layout):
    grads = tuple(torch.full_like(x, torch.nan) for x in (q, k, v))
    window = layout[7]
    for own, seen in _sequences(q, *layout[:5], window):
        *inputs, pull = (x.transpose(0, 1) for x in (q[own], k[seen], v[seen], grad[own]))
        found = _attend(*inputs, grad=pull, before=window[0])
        for whole, part, value in zip(grads, (own, seen, seen), found, strict=True):
            whole[part] = value.transpose(0, 1)
    return grads
