"""The paged KV cache: what each layer keeps, who holds each block, and how many blocks there are."""
