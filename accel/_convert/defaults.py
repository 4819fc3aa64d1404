"""What a trainer's defaults, such as TRL's, do to `convert`. It is looked for once, after a model's first forward."""

from collections.abc import Iterable, Iterator

from torch import nn

from .logits.heads import Heads, looks_like_a_head

SWITCH = "gradient_checkpointing"  # an attribute of the modules of transformers and diffusers
TURN_IT_OFF = (
    "For transformers that is activation_checkpointing=False in a trainer's arguments, or else "
    "model.activation_checkpointing_disable(); before its 5.23, both have gradient for activation"
)


def checkpoints(module: nn.Module) -> bool:
    return module.training and vars(module).get(SWITCH) is True


def modules_of(model: object, args: object) -> dict[str, nn.Module]:
    """By name. A converted function has those of the module whose method it is, or that it is given."""
    owner = getattr(getattr(model, "__wrapped__", None), "__self__", None)
    roots: Iterable[object] = [model] if isinstance(model, nn.Module) else [owner, *args]  # type: ignore[misc]
    modules = (nn.Module.named_modules(root) for root in roots if isinstance(root, nn.Module))
    return {name: module for named in modules for name, module in named}


def about_checkpointing(modules: dict[str, nn.Module]) -> Iterator[str]:
    """For `convert` without options."""
    if any(map(checkpoints, modules.values())):
        yield (
            "This model checkpoints its layers, and accel.convert saves nothing inside those. To save more, give it a "
            f"budget, which replaces checkpointing, and turn that off. {TURN_IT_OFF}"
        )


def about_the_head(modules: dict[str, nn.Module], heads: Heads) -> Iterator[str]:
    layers = {name: module for name, module in modules.items() if isinstance(module, nn.Linear)}
    if not layers:
        return
    name, widest = max(layers.items(), key=lambda item: item[1].out_features)
    if looks_like_a_head(widest.out_features, widest.in_features) and not heads.has_met(widest.out_features):
        yield (
            f"defer_logits does nothing here: accel did not get to compute {name or 'the head'}. That is so where a "
            "fused loss takes its weight, as in TRL's trainers and Liger, and where it is quantised, compiled or "
            "checkpointed. A fused loss holds no logits either, so beside one leave the option out"
        )
