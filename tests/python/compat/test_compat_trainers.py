"""What trainers do to vLLM's `LLM` in their own process."""

import pytest
from checkpoints import random_model, save
from updates import bits, fresh_bits, trained

from fulmen.compat.vllm import LLM


def test_trls_colocated_calls(tmp_path):
    model = random_model("llama")
    options = {"enable_sleep_mode": True, "distributed_executor_backend": "external_launcher"}
    llm = LLM(model=save(model, tmp_path / "old"), reproducible=True, block_size=4, **options)
    before, expected = bits(llm.engine), fresh_bits(save(trained(model), tmp_path / "new"))
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    for load in (
        lambda pairs: runner.reload_weights(weights_iterator=pairs, is_checkpoint_format=True),
        lambda pairs: [runner.model.load_weights([pair]) for pair in pairs],
    ):
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        load(model.named_parameters())
        llm.reset_prefix_cache()
        llm.llm_engine.reset_encoder_cache()
        assert llm.llm_engine.is_sleeping()
        llm.wake_up(tags=["kv_cache"])
        assert bits(llm.engine) == expected
    llm.collective_rpc("reload_weights")
    assert bits(llm.engine) == before
    with pytest.raises(ValueError, match='expected "reload_weights"'):
        llm.collective_rpc("init_communicator")
