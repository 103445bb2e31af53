"""How the binding reaches torch, and how it shares the process."""

import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import cases
import pytest
import torch
from accuracy import assert_equal
from cases import Case, each

import fulmen
from fulmen import _core
from fulmen._torch import bridge


def test_the_exchange_api_is_used_where_torch_has_it():
    assert bridge.connect_torch() == hasattr(torch.Tensor, "__dlpack_c_exchange_api__")


@each("case", {"dense": cases.SMALL, "packed": cases.PACKED, "empty": Case(0, 5)})
@each("layout", {name: cases.LAYOUTS[name] for name in ("heads_first", "shifted_by_1")})
def test_without_the_exchange_api(target, case, layout, without_exchange_api):
    inputs, options = case.build(target)
    target.check_forward(*map(layout, inputs), **options)


def test_fp8_without_the_exchange_api(target, without_exchange_api):
    a, b = (torch.randint(-3, 4, (32, 32), device=target.device).float() for _ in range(2))
    factors = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).T
    out = fulmen.gemm(*factors, out_dtype=torch.float32, backend=target.backend)
    assert torch.equal(out, a @ b.T)
    with pytest.raises(TypeError, match="gemm: b has dtype float8_e5m2"):
        fulmen.gemm(factors[0], b.to(torch.float8_e5m2), backend=target.backend)


def test_errors_without_the_exchange_api(cpu, without_exchange_api):
    (q, k, v), _ = cases.SMALL.build(cpu)
    with pytest.raises(TypeError, match="attention: k has dtype float64"):
        fulmen.attention(q, k.double(), v)
    with pytest.raises(ValueError, match="attention: k has layout sparse"):
        fulmen.attention(q, k.to_sparse(), v)


@pytest.mark.parametrize("exchange_api", [True, False])
def test_a_call_keeps_no_tensor_alive(cpu, exchange_api, request):
    if not exchange_api:
        request.getfixturevalue("without_exchange_api")
    q = cpu.randn(1, 5, 2, 16)
    references = [weakref.ref(x) for x in (q, *fulmen.attention(q, q, q, return_lse=True))]
    del q
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.gpu
def test_the_workspace_comes_from_torch_and_goes_back(target):
    (q, k, v), options = Case(128, 4096).build(target)
    k = cases.shifted(k, 1)
    before = torch.cuda.memory_allocated()
    assert target.extra_gpu_bytes(lambda: target.attention(q, k, v, **options)) > k.nbytes
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.gpu
def test_no_memory_for_the_workspace_is_torchs_error(target):
    q = target.randn(1, 1, 16, 256)
    # Overlapping rows at an odd stride: 8 MiB in place, and 32 GiB for each entry once copied.
    k = target.randn(2**22 + 2**13).as_strided((64, 2**22, 16, 256), (1, 1, 1, 1))
    with pytest.raises(torch.OutOfMemoryError):
        target.attention(q.expand(64, -1, -1, -1), k, k)


def test_cpu_threads_follow_torch(cpu):
    inputs, options = Case(2048, 2048, heads=4).build(cpu, torch.float32)
    before = torch.get_num_threads()

    def share_of_other_threads(threads):
        torch.set_num_threads(threads)
        process, own = time.process_time(), time.thread_time()
        fulmen.attention(*inputs, **options)
        return 1 - (time.thread_time() - own) / (time.process_time() - process)

    try:
        assert min(share_of_other_threads(1) for _ in range(3)) < 0.1
        assert max(share_of_other_threads(3) for _ in range(3)) > 0.2
    finally:
        torch.set_num_threads(before)


def test_python_runs_during_cpu_work():
    q = torch.randn(2, 4096, 2, 64)
    out = torch.zeros_like(q)
    samples = out.numpy()[:, ::64, :, 0]
    worker = threading.Thread(
        target=_core.attention, args=(dict.fromkeys("qkv", q), {}, {"out": out})
    )
    worker.start()
    saw_it_half_done = False
    while worker.is_alive() and not saw_it_half_done:
        saw_it_half_done = 0.2 < (samples != 0).mean() < 0.8
    worker.join()
    assert saw_it_half_done


def test_an_argument_that_the_binding_does_not_read_is_an_error():
    x = torch.ones(1, 1, 1, 8)
    with pytest.raises(RuntimeError, match="attention: the binding does not read soft_cap"):
        _core.attention(dict.fromkeys("qkv", x), {"soft_cap": 1.0}, {"out": x.clone()})


def test_calls_from_several_threads():
    torch.manual_seed(0)
    inputs = [torch.randn(1, 300, 4, 32) for _ in range(12)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: fulmen.attention(x, x, x), inputs))
    for x, out in zip(inputs, outputs, strict=True):
        assert_equal("out", out, fulmen.attention(x, x, x))
