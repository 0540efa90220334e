"""Rotary embeddings as other libraries spell them. Each entry makes a function that takes q of
(batch, length, heads, width) and two tables of (length, width).
"""

import pytest
import torch


def _transformers(name):
    return pytest.importorskip(f"transformers.models.{name}.modeling_{name}")


def _of_transformers(name, share=1):
    apply = _transformers(name).apply_rotary_pos_emb

    def rotate(q, cos, sin):
        tables = (each[None, :, : q.shape[-1] // share] for each in (cos, sin))
        return apply(q.transpose(1, 2), q.transpose(1, 2), *tables)[0]

    return rotate


def _gptj():
    turn = _transformers("gptj").rotate_every_two
    return lambda q, cos, sin: q * cos[:, None] + turn(q) * sin[:, None]


def _diffusers(dim):
    apply = pytest.importorskip("diffusers.models.embeddings").apply_rotary_emb
    return lambda q, *tables: apply(q, tables, use_real_unbind_dim=dim, sequence_dim=1)


def _complex():
    apply = pytest.importorskip("diffusers.models.embeddings").apply_rotary_emb
    return lambda q, cos, sin: apply(q, torch.complex(cos, sin)[None, :, ::2], use_real=False)


def _timm():
    apply = pytest.importorskip("timm.layers").apply_rot_embed
    return lambda q, cos, sin: apply(q.transpose(1, 2), sin, cos)


def _assigned(q, cos, sin):
    a, b = q.unflatten(-1, (-1, 2)).unbind(-1)
    c, s, y = cos[:, None, 0::2], sin[:, None, 1::2], torch.empty_like(q)
    y[..., 0::2], y[..., 1::2] = a * c - b * s, a * s + b * c
    return y * 2


WHOLE_HEADS = {
    "llama": lambda: _of_transformers("llama"),
    "gpt-oss": lambda: _of_transformers("gpt_oss", 2),
    "gpt-j": _gptj,
    "flux": lambda: _diffusers(-1),
    "two rows": lambda: _diffusers(-2),
    "complex": _complex,
    "timm": _timm,
    "assigned": lambda: _assigned,
}
SPELLINGS = WHOLE_HEADS | {
    "half of a head": lambda: _of_transformers("gpt_neox", 2),
    "a quarter of a head": lambda: _of_transformers("gpt_neox", 4),
}
