import pytest


@pytest.fixture(scope="session")
def tiny_llama():
    import torch
    import transformers

    def make(**changes):
        torch.manual_seed(0)
        sizes = dict(vocab_size=97, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
        config = transformers.LlamaConfig(**sizes | dict(initializer_range=0.2, use_cache=False) | changes)
        return transformers.LlamaForCausalLM(config)

    return make
