"""For the tests that run in the environment of scripts/test_vllm.sh."""
