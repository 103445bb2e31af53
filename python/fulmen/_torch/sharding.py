"""Runs an operation on DTensors: each rank runs it on its own shards.

A tensor's `axes` name its last axes, a letter for each and "." for one that is never split; "|"
separates the names for different ranks. Each dimension of the mesh splits one letter: the first of
the operation's `shardable` ones along which an argument is already sharded, and which divides
evenly. Other arguments are redistributed to fit, and a plain tensor counts as replicated.

A result that lacks the letter is a partial sum, and so is the gradient of such an input. "k" is a
product's inner axis: an input that lacks it is an addend, which only one rank adds.
"""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fulmen._torch.options import Scalars, Tensors

if TYPE_CHECKING:
    from fulmen._torch.operation import Operation


def run(operation: "Operation", tensors: Tensors, scalars: Scalars) -> Tensors:
    """The results are DTensors."""
    mesh = next(x.device_mesh for x in tensors.values() if isinstance(x, DTensor))
    whole = {key: _on_mesh(operation, key, tensor, mesh) for key, tensor in tensors.items()}
    axes = {key: _axes_of(operation.tensors[key].axes, x) for key, x in whole.items()}
    shardable = operation.shardable(tensors, scalars) if operation.shardable else ""
    letters, shards = _choose(shardable, whole, axes, mesh)
    for key, tensor in whole.items():  # An axis of size 1 is broadcast.
        axes[key] = "".join(
            "." if n == 1 else x for x, n in zip(axes[key], tensor.shape, strict=True)
        )

    moved, local = {}, {}
    for key, tensor in whole.items():
        placements = _placements(letters, axes[key], Replicate())
        fits = tensor.placements == placements
        moved[key] = tensor if fits else tensor.redistribute(placements=placements)
        local[key] = moved[key].to_local(grad_placements=_placements(letters, axes[key], Partial()))
        if (
            "k" in shards
            and shards["k"][0] > 0
            and "k" not in axes[key]
            and tensor.is_floating_point()
        ):
            local[key] = local[key].clone().zero_()
    scalars = {**scalars}
    if operation.for_shard:
        operation.for_shard(local, scalars, shards)

    results = operation(local, scalars)
    for key in operation.written:
        if key in whole and moved[key] is not whole[key]:
            whole[key].copy_(moved[key].redistribute(placements=whole[key].placements))
    for name, result in results.items():
        of_input = axes.get(name[1:]) if operation.backward_of else None
        own = _axes_of(of_input or operation.results[name].axes, result)
        results[name] = DTensor.from_local(result, mesh, _placements(letters, own, Partial()))
    return results


def _on_mesh(operation: "Operation", key: str, tensor: Tensor, mesh: Any) -> DTensor:
    if not isinstance(tensor, DTensor):
        # Each rank may have drawn a seed of its own, and replicas must agree.
        placement = Partial("max") if key == "dropout_seed" else Replicate()
        return DTensor.from_local(tensor, mesh, [placement] * mesh.ndim)
    if tensor.device_mesh != mesh:
        raise ValueError(
            f"{operation.name}: {key} lies on {tensor.device_mesh}; expected {mesh}, as the "
            "DTensors before it"
        )
    return tensor


def _axes_of(names: str, tensor: Tensor) -> str:
    """One letter for each axis."""
    fitting = [x for x in names.split("|") if len(x) >= tensor.dim()] or [names]
    padded = "." * tensor.dim() + fitting[0]
    return padded[len(padded) - tensor.dim() :]


def _choose(
    shardable: str, tensors: dict[str, DTensor], axes: dict[str, str], mesh: Any
) -> tuple[list[str | None], dict[str, tuple[int, int]]]:
    """The letter that each dimension of the mesh splits, and this rank's (index, count) of each."""
    letters: list[str | None] = []
    shards: dict[str, tuple[int, int]] = {}
    for dim in range(mesh.ndim):
        letters.append(None)
        for letter in shardable:
            index, count = shards.get(letter, (0, 1))
            index, count = index * mesh.size(dim) + mesh.get_local_rank(dim), count * mesh.size(dim)
            having = [
                (x, axes[key].index(letter)) for key, x in tensors.items() if letter in axes[key]
            ]
            having = [(x, axis) for x, axis in having if x.shape[axis] != 1]
            if any(x.placements[dim].is_shard(axis) for x, axis in having) and all(
                x.shape[axis] % count == 0 for x, axis in having
            ):
                letters[dim], shards[letter] = letter, (index, count)
                break
    return letters, shards


def _placements(letters: list[str | None], axes: str, lacking: Placement) -> tuple[Placement, ...]:
    return tuple(
        [
            Replicate() if x is None else Shard(axes.index(x)) if x in axes else lacking
            for x in letters
        ]
    )
