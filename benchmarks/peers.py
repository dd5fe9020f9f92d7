"""A case in JAX and in ONNX Runtime, each compiled beforehand and with its input already in place."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from cases import Case


def in_jax(case: Case, x: np.ndarray, dy: np.ndarray) -> Callable[[], Any]:
    import jax
    from jax import numpy as jnp

    trailing = case.norm in ("layer", "rms")
    gamma = jnp.ones(x.shape[-1] if trailing else (x.shape[1], *[1] * (x.ndim - 2)))

    def norm(x: Any, gamma: Any, beta: Any) -> Any:
        if case.norm == "rms":
            return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5) * gamma
        if case.norm == "batch" and case.mode != "train":
            return (x - beta) * jax.lax.rsqrt(gamma + 1e-5) * gamma + beta
        groups = math.gcd(32, x.shape[1]) if case.norm == "group" else x.shape[1]
        view = x if trailing else x.reshape(len(x), groups, -1)
        return jax.nn.standardize(view, (0, 2) if case.norm == "batch" else -1).reshape(x.shape) * gamma + beta

    @jax.jit
    def step(dy: Any, *inputs: Any) -> Any:
        y, backward = jax.vjp(norm, *inputs)
        return y if case.mode == "infer" else (y, backward(dy))

    arguments = (jnp.asarray(dy), jnp.asarray(x), gamma, gamma - 1)
    return lambda: jax.block_until_ready(step(*arguments))


def in_onnx_runtime(layer: torch.nn.Module, x: torch.Tensor) -> Callable[[], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its idle threads would slow the next rival.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    program: Any = torch.onnx.export(layer, (x,), input_names=["x"], opset_version=23, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    inputs = {"x": x.numpy()}
    return lambda: session.run(None, inputs)
