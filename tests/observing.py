"""All that a caller can see of one pass through a model, and where two such passes differ."""

import operator

import torch


def _flattened(value):
    return [leaf for item in value for leaf in _flattened(item)] if isinstance(value, list | tuple) else [value]


def observe(model, x, with_gradients):
    """What a caller can see, by name. A failed backward pass gives no gradients."""
    torch.manual_seed(1)
    leaf = x.clone().requires_grad_(with_gradients)
    given, outputs, seen = leaf * 1, [], {"error": None}
    try:
        with torch.set_grad_enabled(with_gradients):
            outputs = _flattened([model(given), getattr(model, "seen", [])])
    except (RuntimeError, AttributeError) as error:
        seen["error"] = type(error)
    tensors = [given, *outputs]
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    seen |= {f"tensor {place}": tensor.detach() for place, tensor in enumerate(tensors)} | model.state_dict()
    seen["layouts"] = [(t.stride(), t.dtype, t.requires_grad) for t in tensors]
    seen["views"] = [tensor._is_view() for tensor in tensors]
    seen["aliases"], seen["random state"] = list(map(storages.index, storages)), torch.get_rng_state().tolist()
    losses = [(tensor * torch.randn(tensor.shape)).sum() for tensor in outputs if tensor.requires_grad]
    try:
        learning = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        named = ({"x": leaf} if with_gradients else {}) | learning
        gradients = torch.autograd.grad(sum(losses), list(named.values()), allow_unused=True) if losses else ()
    except RuntimeError as error:
        assert "modified" in str(error)
        return seen
    return seen | {f"gradient of {name}": gradient for name, gradient in zip(named, gradients, strict=False)}


def differences(wanted, actual):
    scale = max([float(value.abs().max()) for value in wanted.values() if isinstance(value, torch.Tensor)])

    def differs(name, value):
        if name == "views":  # a program may do less with a view
            return any(map(operator.gt, actual[name], value))
        if not (isinstance(value, torch.Tensor) and isinstance(actual.get(name), torch.Tensor)):
            return name not in actual or (actual[name] is not value and actual[name] != value)
        return not torch.allclose(actual[name], value, rtol=1e-7, atol=1e-9 * scale)

    return [name for name, value in wanted.items() if differs(name, value)]
