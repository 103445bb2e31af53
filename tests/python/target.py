"""A backend under test: makes inputs on its device, runs it, and applies the accuracy rule."""

from dataclasses import dataclass

import capabilities
import torch
from accuracy import Expected

import fulmen


@dataclass(frozen=True)
class Target:
    backend: str
    device: str

    @property
    def on_gpu(self):
        return self.device == "cuda"

    @property
    def is_preferred(self):
        """Whether calls that name no backend get this one."""
        device = "cuda:0" if self.on_gpu else "cpu"
        return any((x.device, x.backend) == (device, self.backend) for x in fulmen.devices())

    def takes_bfloat16(self):
        """False if the kernels that run lack Ampere's instructions."""
        return self.backend != "sm80" or capabilities.present_gpu().has("bfloat16")

    def randn(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, dtype=dtype, device=self.device)

    def randn_like(self, tensor):
        return self.randn(*tensor.shape, dtype=tensor.dtype)

    def full(self, shape, value, dtype=torch.bfloat16):
        return torch.full(shape, value, dtype=dtype, device=self.device)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def attention(self, *tensors, **options):
        return fulmen.attention(*tensors, backend=self.backend, **options)

    def attention_backward(self, *tensors, **options):
        return fulmen.attention_backward(*tensors, backend=self.backend, **options)

    def gradients(self, q, k, v, dout, dlse=None, **options):
        """(dq, dk, dv) through autograd."""
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        out, lse = self.attention(*inputs, return_lse=True, **options)
        if dlse is None:
            return torch.autograd.grad(out, inputs, dout)
        return torch.autograd.grad((out, lse), inputs, (dout, dlse))

    def check_forward(self, q, k, v, **options):
        __tracebackhide__ = True
        out, lse = self.attention(q, k, v, return_lse=True, **options)
        assert (out.dtype, lse.dtype) == (options.get("out_dtype") or q.dtype, torch.float32)
        Expected(q, k, v, **options).check(out=out, lse=lse)
        return out, lse

    def check_backward(self, q, k, v, dout=None, dlse=None, **options):
        __tracebackhide__ = True
        if dout is None:
            dout = self.randn_like(q).to(options.get("out_dtype") or q.dtype)
        gradients = self.gradients(q, k, v, dout, dlse, **options)
        Expected(q, k, v, dout, dlse, **options).check_gradients(gradients)
        return gradients

    def check_all(self, q, k, v, **options):
        """The output, the LSE and every gradient, the bias's and the sinks' too, by name."""
        __tracebackhide__ = True
        inputs = {"q": q, "k": k, "v": v} | {
            n: options[n] for n in ("bias", "sinks") if n in options
        }
        leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
        out, lse = self.attention(return_lse=True, **options | leaves)
        dout, dlse = self.randn_like(out), self.randn_like(lse)
        gradients = torch.autograd.grad((out, lse), list(leaves.values()), (dout, dlse))
        results = {"out": out, "lse": lse}
        results |= {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
        Expected(q, k, v, dout, dlse, **options).check(**results)
        return results

    def extra_gpu_bytes(self, call):
        """The most memory that `call` holds at once, its results included."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
