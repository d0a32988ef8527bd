"""One job on several engines. Ray Data places the workers, deals out the batches, and retries those of a dead worker.

Nothing imports this package, or Ray, until a job asks for workers.
"""
