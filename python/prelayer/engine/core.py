"""The engine's loop, over token ids. A step is queued before the tokens of the one before it are read:

    host     | schedule n, launch its forward | read tokens n - 1 | launch sampling n | schedule n + 1 ...
    device   |  forward n - 1 | sampling n - 1 | forward n ............................| sampling n |

So the host's work hides behind the GPU's, and sampling still knows all of a sequence's tokens.
"""

import dataclasses
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager

import torch
from transformers import PreTrainedModel

from prelayer._text import shortened
from prelayer.engine.answer import Answer
from prelayer.engine.cache.sizing import MAX_RUNNING, sizes_for
from prelayer.engine.encoder import Encoded, Encoder
from prelayer.engine.inputs.prefetch import Prefetcher, Task
from prelayer.engine.inputs.prompts import PromptMaker
from prelayer.engine.metadata import in_step_order
from prelayer.engine.model import context, fusion, probe, warmup
from prelayer.engine.model_runner import ModelRunner
from prelayer.engine.options import Options
from prelayer.engine.sampler import Sampled, sample
from prelayer.engine.scheduler import Scheduler
from prelayer.engine.sequence import Sequence


@dataclasses.dataclass(eq=False)
class _Call:
    prefetcher: Prefetcher
    answers: deque[Answer] = dataclasses.field(default_factory=deque)  # finished, and not yet yielded
    num_open: int = 0
    num_new_tokens: int = 0


class Engine:
    """Making one raises ValueError for a model that cannot be served. Several streams may be open, in one thread."""

    def __init__(self, model: PreTrainedModel, options: Options, captures_graphs: bool) -> None:
        self._model, self._options, self._captures_graphs = model, options, captures_graphs
        self._device, self._dtype = model.device, model.dtype
        self._lifetime, self._in_call = ExitStack(), ExitStack()
        self._calls: set[_Call] = set()
        self._open: dict[Sequence, _Call] = {}
        self._encoding: deque[tuple[Future[Encoded], list[Sequence]]] = deque()
        self._sampled: Sampled | None = None
        self._is_closed, self._busy = False, threading.Lock()
        self._set_up()

    def stream(
        self, tasks: Iterable[Task], num_threads: int, on_tokens: Callable[[int], object] | None = None
    ) -> Generator[Answer, None, None]:
        """Answers as they finish. A bad request gets an error; a failure of the engine or of `tasks` is raised."""
        with self._call(tasks, num_threads) as call:
            while call.num_open or not call.prefetcher.is_done:
                try:
                    with self._stepping():
                        self._take(call)
                        self._collect_features()
                        self._step()
                finally:  # what is finished comes before a failure
                    while call.answers:
                        yield call.answers.popleft()
                if on_tokens and (count := call.num_new_tokens):
                    call.num_new_tokens = 0
                    on_tokens(count)
            yield from call.answers  # which another stream's steps have finished
            if call.prefetcher.failure:
                raise call.prefetcher.failure

    def close(self) -> None:
        self._is_closed = True
        for call in self._calls:
            call.num_open += 1  # so that it does not end as if it were complete
            call.prefetcher.close()
        with self._lifetime, self._in_call:
            self._open.clear()
        for name in ("_model", "_forwards", "_encoder", "_scheduler", "_stamp"):  # the weights may now be freed
            vars(self).pop(name, None)

    def _set_up(self) -> None:
        model, options = self._model, self._options
        self._lifetime.close()
        if (model.device, model.dtype) != (self._device, self._dtype):
            raise ValueError(f"the model was moved to {model.dtype} on {model.device}: make a new LLM for it")
        with ExitStack() as lifetime:
            with torch.no_grad(), context.without_cudnn_attention():
                self._capabilities = capabilities = probe.examine(model)
                expected = warmup.own_logits(model) if capabilities.syncs_in_decode is None else None
                lifetime.enter_context(context.patched(model))
                fuses = capabilities.layers.are_paged(self._device)
                self._forwards = fusion.faster_forwards(model, fuses)
            self.sizes = sizes_for(model, capabilities.layers.specs, capabilities.max_length, options)
            with context.in_call(model, self._forwards), context.launching(self._device):
                if expected is not None:
                    capabilities.syncs_in_decode = warmup.warm_up(model, capabilities, self.sizes, expected)
                self._runner = ModelRunner(model, capabilities, self.sizes)
            lifetime.callback(delattr, self, "_runner")
            warmup.warn_if_slow(model, capabilities)
            self._forwards |= fusion.compiled_forwards(model) if options.compile else {}
            if self._captures_graphs:
                with context.in_call(model, self._forwards), context.launching(self._device):
                    self._runner.capture_graphs()
            self._lifetime = lifetime.pop_all()
        self.prompts = PromptMaker(model, capabilities, self.sizes)
        self._scheduler, self._stamp = Scheduler(self.sizes, options), context.stamp(model)

    @contextmanager
    def _call(self, tasks: Iterable[Task], num_threads: int) -> Iterator[_Call]:
        if not self._calls:
            with self._alone():
                self._in_call.close()  # in case an interrupt cut the last call's end short
                if context.stamp(self._model) != self._stamp:
                    self._stamp = []  # until it has worked
                    self._set_up()
                self._in_call.enter_context(context.in_call(self._model, self._forwards))
                self._in_call.callback(self._abort_left)
                self._encoder = Encoder(self._model, self._capabilities, self.sizes.max_batch_tokens)
                self._in_call.enter_context(closing(self._encoder))
        self._calls.add(call := _Call(Prefetcher(tasks, 2 * self.sizes.max_batch_tokens, num_threads)))
        try:
            yield call
        finally:
            self._calls.remove(call)
            with ExitStack() if self._calls else self._in_call:
                call.prefetcher.close()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if self._is_closed:
            raise RuntimeError("the engine is closed")
        if not self._busy.acquire(blocking=False):
            raise RuntimeError("the engine is in a step: use it from one thread, and not from a request's callback")
        try:
            yield
        finally:
            self._busy.release()

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        with self._alone(), context.launching(self._device):
            try:
                self._abort_left()
                yield
            except BaseException:  # it may come anywhere, and blocks may be published that no step has written
                self._scheduler, self._sampled = Scheduler(self.sizes, self._options), None
                for sequence in self._open:
                    sequence.num_tokens, sequence.num_computed, sequence.slot = len(sequence.token_ids), 0, -1
                    self._scheduler.add(sequence)
                raise

    def _abort_left(self) -> None:
        """Drops the sequences of streams that were left."""
        for sequence in [sequence for sequence, call in self._open.items() if call not in self._calls]:
            self._drop(sequence)
        if not self._calls or self._is_closed:
            self._sampled = None
            self._encoding.clear()
            self._runner.drop_rows(set())
            self._runner.check()

    def _take(self, call: _Call) -> None:
        """Keeps the next step's prompts at hand."""
        scheduler, step = self._scheduler, self.sizes.max_batch_tokens
        if call.prefetcher.is_done or len(scheduler.waiting) >= MAX_RUNNING or scheduler.num_to_prefill() >= step:
            return
        with_media = []
        for taken in call.prefetcher.take(step, is_idle=not self._open):
            if isinstance(taken, Answer):
                call.answers.append(taken)
            for sequence in taken if isinstance(taken, list) else ():
                sequence.max_length = min(sequence.max_length, self.sizes.cache_tokens + 1)  # the last is never cached
                self._open[sequence], call.num_open = call, call.num_open + 1
                scheduler.add(sequence)
                if sequence.prompt.features:
                    sequence.is_ready = False
                    with_media.append(sequence)
        if with_media:
            self._encoding.append((self._encoder.submit([*dict.fromkeys(s.prompt for s in with_media)]), with_media))

    def _collect_features(self) -> None:
        while self._encoding:
            future, sequences = self._encoding[0]
            while not future.done():
                if not self._has_time():
                    return
                wait([future], 0.001)
            errors, computed = future.result()
            if computed is not None:
                computed.wait()  # on the steps' stream, and not on the host
            for sequence in sequences:
                sequence.is_ready = True
                if sequence.prompt in errors and sequence in self._open:
                    self._fail(sequence, errors[sequence.prompt])
            self._encoding.popleft()

    def _has_time(self) -> bool:
        """Whether features would fill the next step, and launching it at once would not keep the GPU any busier."""
        scheduler, copied = self._scheduler, self._sampled and self._sampled.copied
        if not scheduler.can_admit or scheduler.num_to_prefill(only_ready=True) >= self.sizes.max_batch_tokens:
            return False
        return not copied.query() if copied else not scheduler.num_to_prefill(only_ready=True) and not scheduler.running

    def _step(self) -> None:
        chunks = in_step_order(self._scheduler.schedule())
        try:
            logits = self._runner.run(chunks) if chunks else None
        except Exception as error:  # whatever a model raises here, the fault is no one request's
            raise RuntimeError(f"a step failed with {type(error).__name__}: {error}") from error
        finally:
            self._read_tokens()
        for sequence, *_ in chunks:
            if sequence.num_tokens == sequence.max_length:  # or the next step would compute a token too many
                self._scheduler.remove(sequence)
        if logits is not None:
            self._sampled = sample(self._runner.tokens, logits, chunks)

    def _read_tokens(self) -> None:
        sampled, self._sampled = self._sampled, None
        for sequence, token in sampled.read() if sampled else ():
            if call := self._open.get(sequence):
                call.num_new_tokens += 1
                try:
                    if reason := sequence.append(token):
                        self._finish(sequence, reason)
                except Exception as error:  # such as from its `stop` function
                    self._fail(sequence, shortened(error))

    def _finish(self, sequence: Sequence, reason: str) -> None:
        choice, answer = sequence.choice, sequence.answer
        choice.text = sequence.detokenizer.text(choice.token_ids) if sequence.detokenizer else ""
        choice.finish_reason, call = reason, self._drop(sequence)
        if all(each.finish_reason for each in answer.choices):
            vars(answer).update(vars(answer.choices[0]), prompt_tokens=sequence.prompt_len)
            call.answers.append(answer)

    def _fail(self, sequence: Sequence, error: str) -> None:
        """With all the samples of its request."""
        answer, call = sequence.answer, self._open[sequence]
        for each in [other for other in self._open if other.answer is answer]:
            each.choice.finish_reason = "error"
            self._drop(each)
        answer.error, answer.choices = error, []
        call.answers.append(answer)

    def _drop(self, sequence: Sequence) -> _Call:
        self._scheduler.remove(sequence)
        call = self._open.pop(sequence)
        call.num_open -= 1
        return call
